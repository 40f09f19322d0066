"""The lowerings, by family. Each module has a `FAMILY`, and is listed in `index`."""
