"""Add tokens to a text model, so that only their own rows of its embedding and head train."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from frostline.plan.rules import Freeze, with_origin
from frostline.plan.selectors import Named
from frostline.recipes.recipe import Recipe
from frostline.sources.base import Model


def with_new_tokens(recipe: Recipe, model: Model, is_language_model: bool) -> Model:
    """Tokens that the tokenizer has beyond the embedding count as new too. A classifier that is
    trained as it stands is not grown for those: it refuses the texts that have them.

    New rows are zeros here, since a base must have the same bytes on every machine."""
    table, given, tokenizer = recipe["model"], recipe.model.new_tokens or (), model.tokenizer
    module: Any = model.module
    if tokenizer is None or not hasattr(module, "resize_token_embeddings") or not model.vocabulary:
        if given:
            raise table.error("new_tokens", "new_tokens is for a text model of transformers.")
        return model
    if not (given or is_language_model or "adapter" in recipe.document.top):
        return model
    if not all(given):
        raise table.error("new_tokens", "a token cannot be empty. Remove it.")
    if given:
        tokenizer.add_tokens([token for token in given if token not in tokenizer.get_added_vocab()])
    size, grown = model.vocabulary, max(model.vocabulary, len(tokenizer))
    if grown > size:
        with table.running("source", f"growing the embedding from {size} to {grown} tokens"):
            module.resize_token_embeddings(grown, mean_resizing=False)
        for tensor in _tables(module).values():
            tensor.data[size:] = 0
    rows = sorted({*tokenizer.convert_tokens_to_ids(list(given)), *range(size, grown)})
    return replace(model, vocabulary=grown, new_rows=rows)


def token_layers(module: Any) -> dict[str, nn.Module]:
    """Return the embedding and, unless it is tied to that or absent, the language head."""
    first, last = module.get_input_embeddings(), module.get_output_embeddings()
    layers = [first] if last is None or last.weight is first.weight else [first, last]
    return {name: layer for name, layer in module.named_modules() if layer in layers}


@torch.no_grad()
def start_at_mean(rows: Tensor, table: Tensor) -> Tensor:
    """Return the rows, with the mean of the table in place of those that are zero. A new token is
    then no likelier than the others (Hewitt, 2021)."""
    return torch.where(rows.any(1, keepdim=True), rows, table.mean(0, dtype=rows.dtype))


def with_old_rows_frozen(model: Model) -> Model:
    """Without an adapter, the tables train themselves."""
    if not model.new_rows:
        return model
    tables, new = _tables(model.module), list(model.new_rows)
    for table in (tensor.data for tensor in tables.values() if tensor.ndim == 2):
        table[new] = start_at_mean(table[new], table)
    old = sorted(set(range(model.vocabulary or 0)).difference(new))
    rule = with_origin(Freeze(Named(tuple(tables)), rows=old), "the new tokens")
    return replace(model, rules=[*model.rules, rule])


def _tables(module: Any) -> dict[str, Tensor]:
    """Return the tensors that have a row for each token, under all of their names."""
    layers = filter(None, (module.get_input_embeddings(), module.get_output_embeddings()))
    wanted = {id(tensor) for layer in layers for tensor in layer.parameters()}
    return {n: p for n, p in module.named_parameters(remove_duplicate=False) if id(p) in wanted}
