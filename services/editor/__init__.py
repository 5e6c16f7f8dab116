"""The server of `plait edit`. Its page is written in `editor/`, and built into `static/`."""
