"""accelerate and transformers, which are slow to import, on tiny models."""

import pytest
import schedulefree
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.testing import assert_close

import optimcore as oc
from optimcore.compat import torch as ot


@pytest.fixture(autouse=True)
def _no_state_between_accelerators():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def accelerated(library, batches, load=None, save=None):
    torch.manual_seed(0)
    model, data = torch.nn.Linear(3, 2), torch.randn(16, 4, 3)
    model.bias.requires_grad_(False)
    opt = library.AdamW(model.parameters(), lr=0.1)
    scheduler = transformers.get_polynomial_decay_schedule_with_warmup(opt, 1, 6)
    accelerator = Accelerator(gradient_accumulation_steps=4, cpu=True)
    model, opt, scheduler = accelerator.prepare(model, opt, scheduler)
    if load:
        accelerator.load_state(load)
    for batch in data[batches]:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            opt.step()
            scheduler.step()
            opt.zero_grad()
    if save:
        accelerator.save_state(save)
    return model, opt


def test_accelerate_accumulates_saves_and_loads(tmp_path):
    expected, _ = accelerated(torch.optim, slice(16))
    _, opt = accelerated(ot, slice(8), save=tmp_path)
    assert opt.optimizer.steps == 2 and len(opt.state) == 1
    for library in (ot, torch.optim):
        model, _ = accelerated(library, slice(8, 16), load=tmp_path)
        assert_close(model.state_dict(), expected.state_dict())


def test_accelerate_refuses_what_it_would_pass_over():
    model = torch.nn.Linear(3, 2)
    with pytest.raises(TypeError, match=r"optimcore\.compat\.torch"):
        Accelerator(cpu=True).prepare(model, oc.AdamW(model))
    opt = ot.AdamW(model)
    with pytest.raises(TypeError, match=r"torch\.optim\.lr_scheduler"):
        Accelerator(cpu=True).prepare(model, opt, oc.lr_scheduler.StepLR(opt, 1))


def trained(kind, folder, resume=None, is_made=False, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        weight_decay=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **more,
    )
    data = [{"input_ids": x, "labels": x} for x in torch.randint(16, (16, 5))]
    transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:2],
        optimizers=(kind(model) if is_made else None, None),
        optimizer_cls_and_kwargs=None if is_made else (kind, {"lr": 0.01}),
    ).train(resume_from_checkpoint=resume and str(resume))
    return model.state_dict()


def test_trainer_trains_and_resumes(tmp_path):
    expected = trained(torch.optim.AdamW, tmp_path / "theirs")
    unbroken = trained(ot.AdamW, tmp_path / "ours")
    assert_close(unbroken, expected)
    resumed = trained(ot.AdamW, tmp_path / "more", tmp_path / "ours/checkpoint-2")
    assert_close(resumed, unbroken, rtol=0, atol=0)
    assert_close(trained(ot.AdamW, tmp_path / "more", tmp_path / "theirs/checkpoint-2"), expected)
    with pytest.raises(TypeError, match=r"optimcore\.compat\.torch"):
        trained(oc.AdamW, tmp_path / "plain", is_made=True)


def test_trainer_switches_the_modes_of_schedule_free_and_saves_in_eval_mode(tmp_path):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2}
    expected = trained(schedulefree.AdamWScheduleFree, tmp_path / "theirs", **evaluating)
    unbroken = trained(ot.AdamWScheduleFree, tmp_path / "ours", **evaluating)
    assert_close(unbroken, expected)
    saved = tmp_path / "ours/checkpoint-2"
    resumed = trained(ot.AdamWScheduleFree, tmp_path / "more", saved, **evaluating)
    assert_close(resumed, unbroken, rtol=0, atol=0)
