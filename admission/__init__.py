"""admission-proxy. The public interface is the command and its HTTP API, not these modules."""

__version__ = "0.3.0"
