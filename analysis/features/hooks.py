"""Which site and layer an SAE reads, from the name that its library gives the place."""

import re
from pathlib import Path
from typing import NamedTuple

_BLOCK = re.compile(r"(?:\w+\.)*?(?:blocks|layers|h)[._](\d{1,9})(?:\.([\w.]+))?", re.ASCII)
_GEMMA_SCOPE_BLOCK = re.compile(r"layer_(\d{1,9})(?:_.*)?", re.ASCII)
_GEMMA_SCOPE_REPOSITORY = re.compile(r"gemma-scope.*-(res|mlp|att|transcoders)\b")
_GEMMA_SCOPE_HOOKS = {
    **dict.fromkeys(("res", "resid_post"), "hook_resid_post"),
    **dict.fromkeys(("mlp", "mlp_out"), "hook_mlp_out"),
    **dict.fromkeys(("att", "attn_out"), "attn.hook_z"),
    **dict.fromkeys(("transcoders", "transcoder", "clt"), "hook_mlp_in"),
}
SUBLAYERS = {"mlp": "mlp_out"} | dict.fromkeys(("attn", "self_attn", "attention"), "attn_out")
# By the name within a block: the site, and whether it is the next layer's.
_WITHIN_BLOCK = {
    **dict.fromkeys(("hook_resid_pre", "hook_in", "input"), ("resid", 0)),
    **dict.fromkeys(("hook_resid_post", "hook_out", ""), ("resid", 1)),
    **dict.fromkeys(("hook_attn_out", "attn.hook_out"), ("attn_out", 0)),
    **dict.fromkeys(("hook_mlp_out", "mlp.hook_out", "post_feedforward_layernorm"), ("mlp_out", 0)),
    **dict.fromkeys(("mlp.hook_post", "mlp.out.hook_in"), ("mlp_act", 0)),
    **dict.fromkeys(("attn.hook_z", "attn.o.hook_in"), ("head_out", 0)),
    "self_attn.o_proj.input": ("head_out", 0),
    **{module: (site, 0) for module, site in SUBLAYERS.items()},
}


class Place(NamedTuple):
    site: str
    layer: int


def place_of(hook: str, site: str | None = None) -> Place | None:
    """Return the site and layer that a hook names, or None if fcdb has no such site.

    A module's name means its output, unless `.input` follows. Gemma Scope's `layer_N` names only
    a block, so it needs `site`.

    >>> place_of("layers.8")
    Place(site='resid', layer=9)
    >>> place_of("blocks.8.attn.hook_z")
    Place(site='head_out', layer=8)
    """
    if site and (match := _GEMMA_SCOPE_BLOCK.fullmatch(hook)):
        return Place(site, int(match[1]) + (site == "resid"))
    if (match := _BLOCK.fullmatch(hook.removesuffix(".output"))) is None:
        return None
    block, within = int(match[1]), match[2] or ""
    if within not in _WITHIN_BLOCK:
        return None
    found, shift = _WITHIN_BLOCK[within]
    return Place(found, block + shift)


def names_site(hook: str | None) -> bool:
    return hook is not None and not _GEMMA_SCOPE_BLOCK.fullmatch(hook)


def sparsify_module_folder(folder: Path) -> Path:
    """Return the folder that is named after a module. With several seeds, each has one inside."""
    return folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder


def sparsify_hook(folder: Path) -> str | None:
    """Return the module that an SAE's folder is named after."""
    folder = sparsify_module_folder(folder)
    is_module = _BLOCK.fullmatch(folder.name) or folder.name in ("embed_tokens", "embed_in", "wte")
    return folder.name if is_module else None


def gemma_scope_hook(folder: Path) -> str | None:
    """Return what the path says, as in gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71."""
    folders = [each.name for each in (folder, *folder.parents)]
    if "embedding" in folders[:3]:
        return "hook_embed"
    for depth, name in enumerate(folders[:3]):
        if block := _GEMMA_SCOPE_BLOCK.fullmatch(name):
            # Gemma Scope 2 has a folder for each site, and the first release a repository.
            in_repository = _GEMMA_SCOPE_REPOSITORY.search("\n".join(folders[depth:]))
            kind = in_repository[1] if in_repository else folders[depth + 1].removesuffix("_all")
            within = _GEMMA_SCOPE_HOOKS.get(kind)
            return f"blocks.{block[1]}.{within}" if within else f"layer_{block[1]}"
    return None
