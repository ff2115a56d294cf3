def obstacle() -> str | None:
    return None
