"""`diff --frozen` says BREACH for a frozen value that changed, and for nothing else."""

import pytest
import torch
from safetensors.torch import save_file

RENAMES = {
    "gamma and beta": lambda n: n.replace("norm.weight", "norm.gamma").replace("m.bias", "m.beta"),
    "wrapped by PEFT": lambda n: "base_model.model." + n.replace("query.", "query.base_layer."),
    "other words": lambda n: n.replace("blocks", "layers").replace("query", "attention.q_proj"),
}


@pytest.fixture
def base():
    shapes = {"query.weight": (4, 4), "query.bias": (4,), "norm.weight": (4,), "norm.bias": (4,)}
    blocks = {f"net.blocks.{n}.{k}": torch.randn(s) for n in range(3) for k, s in shapes.items()}
    return blocks | {
        "net.blocks.1.query.bias": torch.zeros(4),
        "net.table.weight": torch.rand(6, 4),
    }


@pytest.fixture
def diff(cli, tmp_path):
    def run(a, b, frozen="*"):
        for name, tensors in (("a", a), ("b", b)):
            save_file(
                {key: t.clone() for key, t in tensors.items()}, tmp_path / f"{name}.safetensors"
            )
        asked = "diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--frozen", frozen
        done = cli(*asked, "--json")
        assert ("BREACH" in cli(*asked).out) == bool(done.data["breaches"])
        return done.status, len(done.data["breaches"]), len(done.data["not_compared"])

    return run


@pytest.mark.parametrize("how", RENAMES)
def test_a_renamed_tensor_is_compared_and_a_change_to_it_is_still_seen(base, diff, how):
    assert diff(base, {RENAMES[how](name): t for name, t in base.items()}) == (0, 0, 0)
    for key in ("net.blocks.2.query.weight", "net.blocks.0.norm.bias"):
        tuned = base | {key: base[key] + 1}
        assert diff(base, {RENAMES[how](name): t for name, t in tuned.items()}) == (1, 1, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_an_exact_cast_is_equal_and_a_rounding_is_not(base, diff, dtype):
    narrow = {name: tensor.to(dtype) for name, tensor in base.items()}
    wide = {name: tensor.float() for name, tensor in narrow.items()}
    assert diff(narrow, wide) == diff(wide, narrow) == (0, 0, 0)
    wide["net.table.weight"][0, 0] += 1e-6
    assert diff(narrow, wide) == (1, 1, 0)
    assert diff(base, narrow) == (1, len(base) - 1, 0)


def test_the_old_rows_of_a_grown_table_are_compared(base, diff):
    key = "net.table.weight"
    grown = base | {key: torch.cat([base[key], torch.ones(2, 4)])}
    assert diff(base, grown, f"{key}[0:6]") == (0, 0, 0)
    assert diff(base, grown, key) == (1, 0, 1)
    grown[key][5] += 1
    assert diff(base, grown, f"{key}[0:6]") == diff(base, grown, key) == (1, 1, 0)
    assert diff(base, grown, f"{key}[0:5]") == (0, 0, 0)


def test_a_tied_tensor_that_one_file_stores_once(base, diff):
    tied = base | {"net.head.weight": base["net.table.weight"]}
    assert diff(tied, base) == diff(base, tied) == (0, 0, 0)
    assert diff(tied, base | {"net.table.weight": torch.ones(6, 4)}, "net.head") == (1, 1, 0)


def test_a_change_is_seen_behind_both_a_prefix_and_another_spelling(base, diff):
    old = {RENAMES["gamma and beta"](name): t for name, t in base.items()}
    tuned = base | {"net.blocks.0.norm.weight": torch.ones(4)}
    assert diff(old, {f"bert.{name}": t for name, t in tuned.items()}, "*.weight") == (1, 1, 0)


def test_a_teacher_that_was_left_out_is_not_taken_for_its_student(base, diff):
    both = {f"{who}.{name}": t for who in ("teacher", "student") for name, t in base.items()}
    student = {f"student.{name}": t + 1 for name, t in base.items()}
    assert diff(both, student, "teacher") == (1, 0, len(base))


def test_a_tensor_that_is_missing_is_neither_a_breach_nor_a_pass(base, diff):
    assert diff(base, {n: t for n, t in base.items() if "table" not in n}) == (1, 0, 1)
