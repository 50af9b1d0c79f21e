"""The HTTP front: read a request, have it judged, relay it."""
