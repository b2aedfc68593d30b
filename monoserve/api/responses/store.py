class ResponseStore:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
