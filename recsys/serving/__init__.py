"""Bundles, the scorer and the HTTP server."""
