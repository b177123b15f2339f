"""Listener settings: address, allow-list, TLS and size limits. Field names are public setting names."""

import re
import ssl
from ipaddress import IPv6Address, ip_address
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FilePath, IPvAnyNetwork, model_validator


def validate_ae_title(text: str) -> str:
    """Return `text` without surrounding spaces, or raise ValueError if it is not an AE title."""
    title = text.strip()
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise ValueError(f"{text!r} is not an AE title: use 1 to 16 ASCII characters, with no backslash")
    return title


AeTitle = Annotated[str, AfterValidator(validate_ae_title)]


class SettingsModel(BaseModel):
    # Error messages omit input values, because some of them are passwords.
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class TlsSettings(SettingsModel):
    """PEM files for TLS 1.2 or later."""

    certificate: FilePath | None = Field(
        default=None,
        description="The service's certificate: required on a listener, and for mutual TLS to a peer.",
    )
    key: FilePath | None = Field(
        default=None, description="The private key, without a passphrase, unless `certificate` contains it."
    )
    ca: FilePath | None = Field(
        default=None,
        description="The authority that must have signed the peer's certificate. If unset, a listener "
        "requests no certificate, and a destination is checked against the system's authorities.",
    )

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        try:
            self.create_client_context()
        except OSError as error:
            raise ValueError(
                f"the TLS files do not load ({error}): use PEM files, and the certificate's own key "
                "without a passphrase"
            ) from error
        return self

    def create_client_context(self) -> ssl.SSLContext:
        """Return a context that verifies the peer's certificate and host name."""
        return self._load_identity(ssl.create_default_context(cafile=self.ca))

    def create_server_context(self) -> ssl.SSLContext:
        """Return a context that requires a client certificate if `ca` is set."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.ca:
            context.load_verify_locations(self.ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return self._load_identity(context)

    def _load_identity(self, context: ssl.SSLContext) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        if self.certificate:
            # The empty password stops OpenSSL from prompting on an unattended terminal.
            context.load_cert_chain(self.certificate, self.key, password="")
        return context


class Caller(SettingsModel):
    """One entry of the allow-list."""

    ae_title: AeTitle = Field(description="The calling AE title.")
    address: IPvAnyNetwork = Field(
        description="The caller's IP address, or a network such as `10.1.2.0/24`. Not a host name."
    )
    report_port: int | None = Field(
        default=None,
        ge=1,
        le=65535,
        description="The caller's port for storage commitment reports. If unset, they are sent on the "
        "requesting association.",
    )

    def matches_address(self, address: str) -> bool:
        ip = ip_address(address)
        return (ip.ipv4_mapped or ip if isinstance(ip, IPv6Address) else ip) in self.address


class ListenerSettings(SettingsModel):
    host: str = Field(
        default="127.0.0.1", description="The DICOM listen address. Any but loopback requires `callers`."
    )
    port: int = Field(default=11112, ge=0, le=65535, description="The DICOM port.")
    ae_title: AeTitle = Field(default="LYMPH_DICOM", description="The service's called and calling AE title.")
    other_ae_titles: tuple[AeTitle, ...] = Field(
        default=(), description="Further called AE titles to accept, for routing. All others are rejected."
    )
    callers: tuple[Caller, ...] = Field(
        default=(),
        description="The allow-list of AE title and address pairs. If set, it applies to loopback too.",
    )
    tls: TlsSettings | None = Field(
        default=None, description="TLS for the DICOM listener, which then accepts no plain connections."
    )
    max_instance_gb: float = Field(
        default=64, gt=0, description="The size limit of one instance, enforced during the transfer."
    )
    min_free_gb: float = Field(
        default=2, ge=0, description="With less free disk space, instances are rejected as Out of Resources."
    )
    max_associations: int = Field(
        default=32, ge=1, description="The limit on concurrent associations. Further callers must retry."
    )

    @model_validator(mode="after")
    def _validate_listener_access(self) -> Self:
        if not self.callers and not is_loopback(self.host):
            raise ValueError(
                f"listening on {self.host!r} needs an allow-list: add a [[callers]] entry, "
                "with ae_title and address, for each scanner and PACS"
            )
        if self.tls and not self.tls.certificate:
            raise ValueError("listening with TLS needs tls.certificate and tls.key")
        return self

    def find_caller(self, ae_title: str, address: str) -> Caller | None:
        callers = (caller for caller in self.callers if caller.ae_title == ae_title)
        return next((caller for caller in callers if caller.matches_address(address)), None)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
