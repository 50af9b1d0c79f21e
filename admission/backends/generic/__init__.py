"""Any other server with OpenAI's API."""
