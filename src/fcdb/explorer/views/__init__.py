"""The explorer's views. Each is a function of a `Page`, with a template of the same name."""

from fcdb.explorer.views import console, direction, overview, pca, probe, text, texts

# By the path of the view's address.
VIEWS = {
    "": overview.show,
    "texts": texts.show,
    "text": text.show,
    "direction": direction.show,
    "probe": probe.show,
    "map": pca.show,
    "sql": console.show,
}
