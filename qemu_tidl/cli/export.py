def export() -> None:
    """Write a model's export folder."""
