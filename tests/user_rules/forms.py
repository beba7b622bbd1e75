"""Ways in which a rule reaches its surroundings. Each of them changes between the steps."""

PURE = {
    "global": """
        LR = 0.1
        def step(g): return -LR * g
        def between(i): global LR; LR = 0.1 * i
    """,
    "global that changes its type": """
        LR = 1
        def step(g): return -LR * g
        def between(i): global LR; LR = [0, 0.5, np.float32(0.25)][min(i, 2)]
    """,
    "NumPy scalar": """
        LR = np.float64(1)
        def step(g): return -LR * g
        def between(i): global LR; LR = np.cos(i)
    """,
    "integer": """
        T = 1
        def step(g): return g / T**0.5 if T % 2 else -g
        def between(i): global T; T += 1
    """,
    "flag": """
        UP = False
        def step(g): return g if UP else -g
        def between(i): global UP; UP = not UP
    """,
    "dict": """
        config = {"optim": {"lr": 0.1}, "history": [], "rng": np.random.default_rng(0)}
        def step(g): return -config["optim"]["lr"] * config.get("boost", 1) * g
        def between(i):
            config["optim"] = {"lr": 1 / (i + 2)}
            config["history"].append(i)
    """,
    "key that appears": """
        config = {}
        def step(g): return config.get("lr", 1.0) * g * (2 if "twice" in config else 1)
        def between(i): config["lr" if i < 3 else "twice"] = 0.5
    """,
    "dict as keywords": """
        config = {"lr": 0.1}
        def move(g, lr): return lr * g
        def step(g): return move(g, **config)
        def between(i): config["lr"] += 1
    """,
    "dict with attributes": """
        class Config(dict):
            __getattr__ = dict.__getitem__
        config = Config(lr=0.1)
        def step(g): return config.lr * g
        def between(i): config["lr"] += 1
    """,
    "namespace through an alias": """
        args = types.SimpleNamespace(inner=types.SimpleNamespace(lr=0.1))
        def rate(of): return getattr(of, "lr")
        def step(g):
            inner = args.inner
            return rate(inner) * g
        def between(i): args.inner = types.SimpleNamespace(lr=float(i))
    """,
    "module": """
        settings = types.ModuleType("settings"); settings.LR = 0.1
        def step(g): return settings.LR * g
        def between(i): settings.LR *= 0.5
    """,
    "self": """
        class Base:
            decay = 0.9
            def init(self, params): return oc.tree.zeros_like(params)
            def mix(self, m, g): return self.decay * m + g
        class Momentum(Base):
            def __init__(self): self.lr = 0.1
            @property
            def rate(self): return -self.lr
            @staticmethod
            def times(a, b): return a * b
            def mix(self, m, g): return super().mix(m, g)
            def update(self, grads, m, params=None):
                m = oc.tree.map(self.mix, m, grads)
                return oc.tree.map(lambda x: self.times(self.rate, x), m), m
        rule = Momentum()
        def between(i):
            rule.lr *= 0.5
            Base.decay = 0.5
    """,
    "class as the factory": """
        SCALE = 1.0
        class Base:
            def __init__(self, lr): super().__init__(); self.lr = lr
        class Descent(Base):
            def __init__(self, lr: float): super().__init__(-lr)
            def init(self, params): return ()
            def update(self, grads, state, params=None):
                return oc.tree.scale(self.lr * SCALE, grads), state
        rule, hyperparams = Descent, {"lr": oc.linear_schedule(1.0, 0.1, 5)}
        def between(i): global SCALE; SCALE += 1
    """,
    "dataclass and enum": """
        class Way(enum.Enum):
            UP = 1
            DOWN = -1
        @dataclasses.dataclass
        class Config:
            way: Way = Way.UP
            def __call__(self, g): return g * self.way.value if self.way == Way.UP else -2 * g
        step = Config()
        def between(i): step.way = Way.DOWN
    """,
    "closure": """
        def make():
            lr = 0.1
            def set_rate(i): nonlocal lr; lr = 1 / (i + 1)
            return (lambda g: lr * g), set_rate
        step, between = make()
    """,
    "default argument": """
        rates = [0.1]
        def step(g, held=rates, *, more=rates): return held[0] * g + more[0]
        def between(i): rates[0] += 1
    """,
    "partial": """
        config = {"lr": 0.1}
        def move(grads, params, config): return oc.tree.scale(config["lr"], grads)
        rule = oc.chain(oc.clip(1.0), oc.stateless(functools.partial(move, config=config)))
        def between(i): config["lr"] += 1
    """,
    "mask edited in place": """
        mask = np.ones(4)
        def step(g): return g * (1 - mask) / mask.sum()
        def between(i): mask[i % 4] += 1
    """,
    "mask replaced": """
        masks = {"a": np.ones(4, bool), "b": np.zeros(4, bool)}
        rule = oc.stateless(lambda g, p: oc.tree.map(lambda g, m: np.where(m, g, 0), g, masks))
        def between(i): masks["b"] = np.arange(4) < i
    """,
    "array that must be concrete": """
        table = np.array([0.5, 2.0])
        def step(g): return float(table[0]) * g * np.asarray(table)[1]
        def between(i): table[0] = 3 * (i > 2)
    """,
    "array as a static argument": """
        weights = np.ones(4)
        def rule(weights): return by_leaf(lambda g: g * np.sqrt(weights))
        hyperparams = {"weights": weights}
        def between(i): weights[0] += 1
    """,
    "global read by the factory": """
        SCALE = 1.0
        def rule(lr: float, shape: typing.Optional[tuple[int, ...]] = None):
            rate = lr * SCALE
            def move(g: np.ndarray | None) -> typing.Any: return rate * g
            return by_leaf(move)
        hyperparams = {"lr": 0.1}
        def between(i): global SCALE; SCALE += 1
    """,
    "helper redefined": """
        def helper(g): return g
        def step(g): return helper(g)
        def between(i):
            if i == 2: exec("def helper(g): return -3 * g", globals())
    """,
    "code replaced, as autoreload does": """
        def step(g): return g
        def between(i):
            if i == 2: step.__code__ = (lambda g: -3 * g).__code__
    """,
    "built-in shadowed": """
        def step(g): return abs(g)
        def between(i): globals()["abs"] = np.square
    """,
    "count of a loop": """
        N = 1
        def step(g):
            for _ in range(N): g = 0.5 * g
            return g
        def between(i): global N; N = 1 + i // 2
    """,
    "imports, types and errstate": """
        def step(g):
            import numpy
            from math import sqrt
            with np.errstate(divide="ignore"):
                return numpy.tanh(g) * sqrt(2) * (type(g) == np.ndarray) * isinstance(g, np.ndarray)
    """,
    "inner rule and schedule of ours": """
        inner, schedule = oc.adam(0.1), oc.cosine_decay_schedule(1.0, 5)
        def update(grads, state, params=None):
            updates, own = inner.update(grads, state[1], params)
            return oc.tree.scale(oc.call(schedule, state[0]), updates), (state[0] + 1, own)
        rule = oc.GradientTransformation(lambda p: (0, inner.init(p)), update)
        def between(i): global inner; inner = oc.adam(0.2) if i == 2 else inner
    """,
    "mask of an injected rule": """
        ON = True
        def mask(params): return {"a": ON, "b": True}
        inject = oc.inject_hyperparams(oc.adamw, static_args="mask")
        rule = inject(oc.linear_schedule(0.1, 0.0, 9), weight_decay=0.5, mask=lambda p: mask(p))
        def between(i): global ON; ON = i < 2
    """,
    "schedule with side effects": """
        rates = itertools.count(1)
        rule = oc.sgd(oc.join_schedules([lambda count: 1 / next(rates)], []))
    """,
    "call of a nested function": """
        rates, seen = itertools.count(1), []
        def update(grads, count, params=None):
            def rate(count):
                seen.append(count)
                return math.cos(count) / next(rates)
            return oc.tree.scale(oc.call(rate, count), grads), count + 1
        rule = oc.GradientTransformation(lambda p: 0, update)
    """,
    "impure init": """
        def init(params):
            print("starting")
            return np.random.default_rng(0).normal(size=4)
        def rule(lr=0.1):
            return oc.GradientTransformation(
                init, lambda g, s, p=None: (oc.tree.map(lambda g: lr * g * s, g), s))
    """,
}

IMPURE = {
    "counter in a global": ("changes T,", "T += 1", """
        T = 0
        def step(g):
            global T
            T += 1
            return g / T
    """),
    "counter in a closure": ("changes t,", "t += 1", """
        def make():
            t = 0
            def step(g):
                nonlocal t
                t += 1
                return g / t
            return step
        step = make()
    """),
    "counter in the factory": ("changes t,", "t += 1", """
        def rule(lr=0.1):
            t = 0
            def step(g):
                nonlocal t
                t += 1
                return lr * g / t
            return by_leaf(step)
    """),
    "iterator in the factory": ("counter", "next(counter)", """
        def rule(lr=0.1):
            counter = itertools.count(1)
            return by_leaf(lambda g: g / next(counter))
    """),
    "momentum on self": ("changes step.m,", "self.m = 0.9", """
        class Momentum:
            m = 0.0
            def __call__(self, g):
                self.m = 0.9 * self.m + g
                return self.m
        step = Momentum()
    """),
    "momentum on the factory's self": ("changes self.m,", "self.m = 0.9", """
        class Momentum:
            m = 0.0
            def init(self, params): return ()
            def update(self, grads, state, params=None):
                self.m = 0.9 * self.m + grads["a"]
                return {"a": self.m, "b": grads["b"]}, state
        def rule(lr=0.1): return Momentum()
    """),
    "value that init sets": ("keeps 'size' outside", "self.size", """
        class Descent:
            def __init__(self, lr=0.1): pass
            def init(self, params):
                self.size = oc.tree.size(params)
                return ()
            def update(self, grads, state, params=None):
                return oc.tree.scale(1 / self.size, grads), state
        rule = Descent
    """),
    "momentum in a dict": ("changes moments,", "moments[0] =", """
        moments = {}
        def step(g):
            moments[0] = 0.9 * moments.get(0, 0) + g
            return moments[0]
    """),
    "momentum in place": ("in place", "m += g", """
        M = np.zeros(4)
        def step(g):
            m = M
            m += g
            return m + 0
    """),
    "mutable default": ("changes seen,", "seen.append", """
        def step(g, seen=[]):
            seen.append(1)
            return g / len(seen)
    """),
    "attribute of a function": ("changes step.t,", "step.t += 1", """
        def step(g):
            step.t += 1
            return g / step.t
        step.t = 0
    """),
    "deque": ("last.append", "last.append(g)", """
        last = collections.deque(maxlen=3)
        def step(g):
            last.append(g)
            return sum(last)
    """),
    "defaultdict": ("changes sums,", "sums['g'] +=", """
        sums = collections.defaultdict(float)
        def step(g):
            sums['g'] += 1
            return g * sums['g']
    """),
    "np.random": ("draws from np.random.randn,", "randn(4)", """
        def step(g): return g + np.random.randn(4)
    """),
    "generator": ("draws from rng.normal,", "rng.normal", """
        rng = np.random.default_rng(0)
        def step(g): return g + rng.normal(size=4)
    """),
    "generator's method": ("draws from draw,", "draw()", """
        draw = np.random.default_rng(0).normal
        def step(g): return g + draw()
    """),
    "generator in the factory": ("np.random.default_rng", "default_rng(0)", """
        def rule(lr=0.1):
            rng = np.random.default_rng(0)
            return by_leaf(lambda g: g + rng.normal())
    """),
    "random": ("random.random,", "random.random()", """
        def step(g): return g * random.random()
    """),
    "random in Python": ("random", "random.uniform", """
        def step(g): return g * random.uniform(0, 1)
    """),
    "random imported inside": ("rand", "rand()", """
        def step(g):
            from numpy.random import rand
            return g * rand()
    """),
    "iterator": ("uses rates,", "next(rates)", """
        rates = (1 / i for i in itertools.count(1))
        def step(g): return g * next(rates)
    """),
    "clock": ("calls time.time,", "time.time()", """
        def step(g): return g * (time.time() > 0)
    """),
    "print": ("calls print,", "print(", """
        def step(g):
            print(end="")
            return g
    """),
    "globals()": ("calls globals,", "globals()", """
        LR = 1.0
        def step(g): return g * globals()["LR"]
        def between(i): global LR; LR += 1
    """),
    "cache": ("calls rate,", "rate(1)", """
        @functools.cache
        def rate(i): return random.random()
        def step(g): return g * rate(1)
        def between(i): rate.cache_clear()
    """),
    "vectorize": ("noisy", "noisy(1.0)", """
        noisy = np.frompyfunc(lambda x: random.random(), 1, 1)
        def step(g): return g * noisy(1.0)
    """),
    "except": ("catches errors", ": n = ", """
        def step(g):
            try: n = float(np.linalg.norm(g))
            except Exception: n = 1.0
            return g / n
    """),
    "is True": ("`is`", "is True", """
        def update(grads, flag, params=None):
            return oc.tree.scale(2 if flag is True else 1, grads), not flag
        rule = oc.GradientTransformation(lambda p: True, update)
    """),
    "type of a 0-d value": ("array or a scalar", "isinstance(", """
        def update(grads, state, params=None):
            return oc.tree.scale(2 if isinstance(state, np.ndarray) else 1, grads), state
        rule = oc.GradientTransformation(lambda p: np.zeros(()), update)
    """),
    "method of the state": ("State.rate", "state.rate()", """
        LR = 1.0
        class State(typing.NamedTuple):
            count: int
            def rate(self): return LR
        def update(grads, state, params=None):
            return oc.tree.scale(state.rate(), grads), state._replace(count=state.count + 1)
        rule = oc.GradientTransformation(lambda p: State(0), update)
        def between(i): global LR; LR += 1
    """),
    "object in the state": ("Box.t", "box.t += 1", """
        class Box: t = 0
        def update(grads, box, params=None):
            box.t += 1
            return oc.tree.scale(box.t, grads), box
        rule = oc.GradientTransformation(lambda p: Box(), update)
    """),
}  # fmt: skip
"""For each: words of the reason, a part of the line that it must name, and the program."""
