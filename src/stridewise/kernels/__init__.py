"""One file per kernel family, each written once for every target."""
