"""What the tests share: the server, the broker, the registry and a disk that misbehaves."""
