"""The web page: a form made from the settings, and a server that answers it in worker processes."""
