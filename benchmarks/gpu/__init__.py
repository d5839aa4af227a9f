"""An acceptance run for one GPU. It needs no network."""
