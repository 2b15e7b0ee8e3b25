"""Importing activations that another tool computed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fcdb.operation import Flag, command, operation
from fcdb.parameters import ColumnMap, Count, FilePath, Layers, SiteName
from fcdb.printing import print_text
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.handles import DatabaseHandle

Paths = Annotated[
    Any, Flag(kind=list[str], parse=lambda paths: paths[0] if len(paths) == 1 else list(paths))
]
Column = Annotated[Any, Flag(metavar="COLUMN")]


@operation()
def import_activations(
    db: "DatabaseHandle",
    source: Paths,
    queries: Annotated[Any, Flag(kind=Path)] = None,
    *,
    name: str = "imported",
    layers: Layers = None,
    model: FilePath | None = None,
    site: SiteName | None = None,
    n_blocks: Count | None = None,
    dims: str | Sequence[str] | None = None,
    tensor: str | None = None,
    tokens: Column = None,
    token_ids: Column = None,
    skip_first: Annotated[bool | None, Flag("--skip-first/--keep-first")] = None,
    store_dtype: Literal["float32", "float16"] | None = None,
    map: ColumnMap = None,
    quiet: bool = False,
) -> Any:
    """Store activations that another tool computed, from any kind of model, as an experiment.

    Parameters
    ----------
    source
        An array (query, layer, unit), (query, unit) or (query, layer, token, unit), or a .npy or
        .safetensors file that holds one. Or an array (layer, token, unit), (token, unit) or (unit)
        for each query: a list, a generator, or a folder, glob or list of files. Or vLLM's
        hidden-state files, or an export of fcdb's in any format.
    queries
        One row of labels for each query, from anything that `load_records` reads, or a list of
        texts. Rows need no text. An export has its own.
    name
        The new experiment's name.
    layers
        The number of each layer in the arrays, as in 4,8. The default is 0, 1 and so on. For an
        export, they are the layers to take, and the default is all.
    model
        The model's name. Experiments can share probes and directions only if it is the same. Of a
        path, only the last part is recorded.
    site
        The site that the values come from. The default is resid.
    n_blocks
        The model's number of blocks. Without it, `depth` is NaN, and layer -1 is the last imported.
    dims
        Each array's dimensions, if they are not as above: unit and any of query, layer and token,
        as in query,token,unit. With query, each array in a list or a folder is a batch.
    tensor
        The tensor to read from a safetensors file that has several.
    tokens, token_ids
        The column of `queries` that lists each query's tokens, as strings or as ids. In Python,
        also those lists themselves. Unknown tokens have the text "" and the id -1.
    skip_first
        Whether position 0 is a language model's first token, which `mean`, probes and searches
        then leave out. The default is to do so only if the tokens are known.
    store_dtype
        The type to store. The default is float16 for float16 values, and otherwise float32.
    map
        The rows' id column, or columns to leave out, as in id=file or ignore=notes.

    Returns
    -------
    The experiment. Everything works on it except what needs a model or a lens.

    Notes
    -----
    The values are streamed, files are memory-mapped, and no pickle is ever loaded. The experiment
    appears whole or not at all. Under an existing name, the same data change nothing, and any other
    are refused.

    Rows and arrays are matched in order. The files of a folder or a glob are in natural order, with
    2 before 10, unless a column of the rows names each file, with any folder or suffix. Without
    rows, the files' names are the ids.

    Each query has one run, named `text`. A query with one vector for each layer is stored as a
    single token, so every readout gives that vector. An export keeps its runs, and if it has only
    some tokens, `position` counts those.

    A probe keeps queries in one fold if they have the same tokens, or else the same `text`, or else
    the same values.

    Examples
    --------
    >>> exp = db.import_activations("vit.npy", "images.csv", layers=[4, 8])  # doctest: +SKIP
    """
    import os

    from fcdb.ingest.importing.manifests import Declared
    from fcdb.ingest.importing.pipeline import open_source, run_import
    from fcdb.ingest.importing.rows import with_tokens
    from fcdb.store.folder import ExperimentFolder
    from fcdb.store.layer_choice import named_layers

    folder, numbers = (
        ExperimentFolder(db.path, name),
        None if layers is None else named_layers(layers),
    )
    opened = open_source(source, queries, map, numbers, dims, tensor)
    opened = with_tokens(with_tokens(opened, tokens, "tokens"), token_ids, "token-ids")
    declared = Declared(
        os.fspath(model) if model else None, site, n_blocks, skip_first, store_dtype
    )
    run_import(folder, opened, declared, Reporter(quiet))
    return db[name]


@command(import_activations, "import", ["source"])
def _import(db: "DatabaseHandle", call: Callable[..., Any]) -> None:
    exp = call(db)
    print_text(f"{exp.name}: {exp.folder.coverage().n_stored:,} queries stored")
