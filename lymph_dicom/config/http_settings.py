"""Settings of the HTTP server, which serves the review page and DICOMweb."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, IPvAnyNetwork, model_validator

from storescp.settings import SettingsModel, TlsSettings, is_loopback

DEFAULT_HTTP_PORT = 8112

Origin = Annotated[str, Field(pattern=r"^https?://[A-Za-z0-9.:\[\]-]+$")]


class HttpProxy(SettingsModel):
    """A reverse proxy that terminates TLS, and may authenticate users."""

    addresses: tuple[IPvAnyNetwork, ...] = Field(
        min_length=1, description="The proxy's IP addresses or networks."
    )
    user_header: str | None = Field(
        default=None,
        pattern=r"^[A-Za-z0-9-]+$",
        description="The header that carries the user name. If unset, users sign in with tokens.",
    )
    organization: str = Field(default="", description="The organization of the users that the proxy names.")


class HttpSettings(SettingsModel):
    http_host: str = Field(
        default="127.0.0.1",
        description="The HTTP listen address. Any but loopback requires `http_tls` or `http_proxy`.",
    )
    http_port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description="The HTTP port. If unset, 8112, or a free port if that is taken.",
    )
    http_tls: TlsSettings | None = Field(default=None, description="Serve HTTPS with these files.")
    http_proxy: HttpProxy | None = Field(default=None, description="A reverse proxy that terminates TLS.")
    http_origins: tuple[Origin, ...] = Field(
        default=(), description="Origins of other viewers that may read DICOMweb, with a token."
    )
    viewer_dir: Path = Field(
        default_factory=lambda: Path.home() / ".local/share/lymph-dicom-viewer",
        description="The directory of the installed viewer library.",
    )

    @model_validator(mode="after")
    def _validate_http_encryption(self) -> Self:
        if self.http_tls and not self.http_tls.certificate:
            raise ValueError("serving HTTPS needs http_tls.certificate and http_tls.key")
        if not (is_loopback(self.http_host) or self.http_tls or self.http_proxy):
            raise ValueError(
                f"serving the review page on {self.http_host!r} needs [http_tls], with a certificate and "
                "key, or [http_proxy], with the addresses of the proxy that terminates TLS"
            )
        return self
