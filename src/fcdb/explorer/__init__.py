"""The explorer: a local web page on which to browse a database.

`server` answers the browser, and hands each view to a process that `workers` manages. In that
process, `worker` runs one of `views`, which calls the public API and sends its panels as HTML.
"""
