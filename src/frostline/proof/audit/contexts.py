"""Define the two context managers of the audit: one reports, and one asserts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from frostline.errors import PlanError
from frostline.plan.model_index import ModelIndex
from frostline.plan.selectors import Selector, as_selector, resolve_all
from frostline.proof.audit.auditor import Auditor
from frostline.proof.audit.findings import CAUSES, Findings
from frostline.proof.audit.hooks import GlobalHooks
from frostline.proof.audit.replicas import ReplicaComparer

Selectors = Selector | str | Iterable[Selector | str]


@contextmanager
def audit(model: nn.Module, frozen: Selectors = ()) -> Iterator[Findings]:
    """Watch any training loop, and change nothing.

        with fl.audit(model) as found:
            train(model)
        print(found)

    Afterwards `found.leaks` maps the `state_dict` key of each tensor that looked frozen and changed
    to its finding, and `found.warnings` lists the other findings. A tensor looks frozen while it
    gets no gradient or has a zero rate, and throughout if `frozen` selects it.
    """
    if not isinstance(model, nn.Module):
        raise PlanError(f"An audit needs a torch.nn.Module, got a {type(model).__name__}.")
    found, replicas = Findings(), ReplicaComparer()
    auditor = Auditor(model, _resolve(model, frozen), replicas)
    try:
        replicas.join()
        with GlobalHooks(auditor).attached():
            yield found
    except BaseException:
        replicas.leave()
        raise
    finally:
        auditor.gradients.remove()
        auditor.finish(found)
    # Statistics that move are each rank's own.
    shared = (
        watched
        for name, watched in auditor.model.tensors.items()
        if watched.is_parameter or (watched.frozen and name not in found.leaks)
    )
    found.warnings.extend(replicas.compare(shared, auditor.updates))


@contextmanager
def assert_frozen(
    model: nn.Module, frozen: Selectors = (), *, allow: str | Iterable[str] = ()
) -> Iterator[Findings]:
    """Run an `audit`, and raise `AssertionError` on any finding whose cause is not in `allow`, or
    if nothing looked frozen at all."""
    __tracebackhide__ = True
    allowed = {allow} if isinstance(allow, str) else set(allow)
    if unknown := sorted(allowed - CAUSES.keys()):
        raise PlanError(f"There is no cause {unknown[0]!r}. The causes are {', '.join(CAUSES)}.")
    with audit(model, frozen) as found:
        yield found
    leaks = {name: leak for name, leak in found.leaks.items() if leak.cause not in allowed}
    warnings = [warning for warning in found.warnings if warning.cause not in allowed]
    if leaks or warnings:
        raise AssertionError(str(Findings(leaks, warnings, found.frozen)))
    if not found.frozen:
        raise AssertionError(
            "Nothing looked frozen, so nothing was checked. Freeze a part of the model, or name "
            'the part that should be, as in frozen="backbone".'
        )


def _resolve(model: nn.Module, frozen: Selectors) -> frozenset[str]:
    is_one = isinstance(frozen, str | nn.Module) or not isinstance(frozen, Iterable)
    if not (selectors := list(map(as_selector, [frozen] if is_one else frozen))):  # type: ignore[arg-type]
        return frozenset()
    return resolve_all(selectors, ModelIndex(model).name_index)
