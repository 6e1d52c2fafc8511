class VLLMValidationError(Exception):
    """As in vLLM, it is no ValueError."""
