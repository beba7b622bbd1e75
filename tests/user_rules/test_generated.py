"""Generated rules, pure or not, in surroundings that change: the default equals `fused=False`."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.user_rules.programs import run_both

SURROUNDINGS = """
LR, N, FLAG, MASK = 0.5, 1, True, np.ones(4)
config = {"lr": 0.25, "nested": [1.5, {"x": 2.0}]}
rng, counter, log = np.random.default_rng(0), itertools.count(1), []
class Holder:
    shared = 0.75
    def __init__(self): self.lr, self.m = 0.125, np.zeros(4)
    @property
    def twice(self): return 2 * self.lr
    def scaled(self, x): return self.shared * x
holder = Holder()
def helper(x): return x * LR
def through(thing, key): return thing[key]
"""
READS = """LR; N; MASK; config["lr"]; config["nested"][0]; through(config["nested"][1], "x")
holder.lr; holder.twice; holder.m; holder.shared; Holder.shared; len(log); count; kept[0]; lr
(2 if FLAG else 3); sum(config["nested"][:1]); MASK.sum(); float(MASK[0]); math.cos(LR); m; a; g"""
IMPURE_READS = "rng.normal(); random.random(); np.random.rand(4); next(counter)"
STATEMENTS = """a = a + {}; a = helper(a) - {}; a = holder.scaled(a) * {}; a *= {}; m = 0.5 * m + {}
b = a; b += {}; b = a.reshape(2, 2); a = a + b.ravel(); a = np.where(a > 0, a, {}); b = b * 1"""
EFFECTS = """np.clip(a, -1, 1, out=a); a[0] = 1; m *= 0.5; holder.m = holder.m + g; holder.m += g
log.append(1); config["lr"] *= 0.5; kept[0] += 1; N += 1; a = a / (count - 2); Holder.shared += 1
a = a + 1 / (count - 2); MASK[0] += 1"""
CHANGES = """LR = LR * 0.5; LR = i; N += 1; FLAG = not FLAG; MASK[i % 4] = i; MASK = MASK + 1
config["lr"] += 1; config["nested"] = [1.0 * i, {"x": -1}]; config[i] = i; holder.lr += 1
holder = Holder(); Holder.shared += 1; holder.shared = 3.0; holder.m[1] = i; log.append(i)
helper = lambda x: -x; Holder.scaled = lambda self, x: x + self.lr; pass"""


def one_of(text):
    return st.sampled_from([part.strip() for part in text.replace("\n", ";").split(";")])


@st.composite
def programs(draw):
    reads, statements = one_of(READS), one_of(STATEMENTS)
    if draw(st.integers(0, 3)) == 0:
        reads |= one_of(IMPURE_READS)
    if draw(st.booleans()):
        statements |= one_of(EFFECTS)
    body = [x.format(draw(reads)) for x in draw(st.lists(statements, min_size=2, max_size=6))]
    changes = draw(st.lists(one_of(CHANGES), min_size=5, max_size=5))
    lines = [
        "def rule(lr=0.5):",
        "    kept = [1.0]",
        "    def leaf(g, m, count):",
        "        global N",
        "        a, b = g * 1, g * 2",
        *(f"        {line}" for line in body),
        "        return a + b.ravel(), m",
        "    def update(grads, state, params=None):",
        "        step, m = leaf(grads['a'], state[0], state[1])",
        "        return {'a': step, 'b': grads['b']}, (m, state[1] + 1)",
        "    return oc.GradientTransformation(lambda params: (np.zeros(4), 0), update)",
        draw(st.sampled_from(["rule = rule()", "hyperparams = {'lr': lambda i: 1 / (i + 1)}"])),
        "def between(i):",
        "    global LR, N, FLAG, MASK, holder, helper",
        *(f"    if i >= {draw(st.integers(0, 4))}: {change}" for change in changes),
    ]
    return SURROUNDINGS + "\n".join(lines)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(programs())
def test_the_default_equals_eager(program):
    run_both(program)
