"""Where the sidecar listens, and who may call it."""

from pydantic import BaseModel, Field, field_validator


class HttpSettings(BaseModel):
    http: str = Field(default="127.0.0.1:8473", description="HOST:PORT of the API and the probes.")

    @property
    def http_address(self) -> tuple[str, int]:
        host, _, port = self.http.rpartition(":")
        return host.strip("[]"), int(port)

    @field_validator("http")
    @classmethod
    def _check_http(cls, value: str) -> str:
        host, _, port = value.rpartition(":")
        if not host or not (port.isascii() and port.isdigit() and int(port) < 65536):
            raise ValueError("http must be HOST:PORT, such as 127.0.0.1:8473")
        return value
