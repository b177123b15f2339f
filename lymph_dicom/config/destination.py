"""Settings of one destination: a PACS or archive, reached by DIMSE or DICOMweb, or an LIS, reached by HL7."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, model_validator

from storescp.settings import SettingsModel, TlsSettings, validate_ae_title

Output = Literal["seg", "sr", "ann", "pdf", "map"]
# Without "map": a PACS that rejects Parametric Maps would have a failed delivery for every slide.
DEFAULT_OUTPUTS: tuple[Output, ...] = ("seg", "sr", "ann", "pdf")
MLLP_PREFIX = "mllp://"
HL7_OUTPUTS = ("sr",)  # each SR is sent as an ORU message


class DicomAddress(NamedTuple):
    ae_title: str
    host: str
    port: int

    @classmethod
    def from_text(cls, text: str) -> "DicomAddress":
        match = re.fullmatch(r"(.+)@(?:\[([^\]]+)\]|([\w.-]+)):(\d{1,5})", text.strip())
        if not match or not 0 < int(match[4]) < 65536:
            raise ValueError("write the address as AET@HOST:PORT, such as PACS@10.0.0.5:104")
        return cls(validate_ae_title(match[1]), match[2] or match[3], int(match[4]))

    def __str__(self) -> str:
        return f"{self.ae_title}@{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


class Hl7Settings(SettingsModel):
    """Identifiers in the messages to an `mllp://` destination."""

    sending_application: str = Field(default="LYMPH_DICOM", description="MSH-3, and the namespace of OBR-3.")
    sending_facility: str = Field(default="", description="MSH-4.")
    receiving_application: str = Field(default="", description="MSH-5.")
    receiving_facility: str = Field(default="", description="MSH-6.")
    assigning_authority: str = Field(
        default="", description="PID-3.4, for slides that have no Issuer of Patient ID."
    )


class Destination(SettingsModel):
    """A table of these settings, or only the address."""

    address: str = Field(
        description="`AET@HOST:PORT` for C-STORE, a DICOMweb root URL, or `mllp://HOST:PORT` for HL7."
    )
    outputs: tuple[Output, ...] = Field(
        default=DEFAULT_OUTPUTS,
        description="The results that it receives; `map` is the size map. Not for HL7.",
    )
    send_source: bool = Field(
        default=False, description="Also forward received slides and ROIs, unchanged. Results are sent first."
    )
    commitment: bool = Field(default=False, description="Request storage commitment. Not for DICOMweb.")
    archive: bool = Field(
        default=False, description="Its confirmation of a slide allows retention to purge it."
    )
    retrieve: Literal["c-get", "c-move", "wado-rs"] | None = Field(
        default=None, description="The method for retrieving slides from it."
    )
    rejection_notes: bool = Field(
        default=False, description="It acts on IOCM rejection notes, so withdrawn results are rejected there."
    )
    hl7: Hl7Settings = Field(default=Hl7Settings(), description="Identifiers in HL7 messages.")
    tls: TlsSettings | None = Field(default=None, description="Connect with TLS, using these files.")
    username: str | None = Field(default=None, description="The user name for HTTP Basic authentication.")
    password: SecretStr | None = Field(
        default=None, description="The password for HTTP Basic authentication. Unencrypted over `http://`."
    )
    token: SecretStr | None = Field(
        default=None, description="An HTTP Bearer token. Unencrypted over `http://`."
    )
    timeout_s: float = Field(
        default=30,
        gt=0,
        le=86400,
        description="The timeout for connecting and for each response. A transfer gets 1 s more per MB.",
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_address(cls, value: object) -> object:
        table = {"address": value} if isinstance(value, str) else value
        if isinstance(table, dict) and str(table.get("address")).lower().startswith(MLLP_PREFIX):
            return {"outputs": HL7_OUTPUTS, **table}
        return table

    @model_validator(mode="after")
    def _validate_protocol_options(self) -> Self:
        if self.is_hl7:
            self._validate_hl7_options()
            return self
        if self.hl7 != Hl7Settings():
            raise ValueError("hl7 needs an address of the form mllp://HOST:PORT")
        if self.is_web:
            self._validate_web_options()
            return self
        DicomAddress.from_text(self.address)
        if self.retrieve == "wado-rs" or self.username or self.password or self.token:
            raise ValueError("wado-rs, username, password and token need a DICOMweb URL as the address")
        return self

    def _validate_hl7_options(self) -> None:
        if (
            not re.fullmatch(r"(?i)mllp://(\[[0-9a-f:.]+\]|[\w.-]+):\d+/?", self.address)
            or not urlsplit(self.address).port
        ):
            raise ValueError("write the address as mllp://HOST:PORT, such as mllp://10.0.0.7:2575")
        allowed_names = {"address", "outputs", "hl7", "tls", "timeout_s"}
        if self.outputs != HL7_OUTPUTS or any(
            getattr(self, name) for name in self.model_fields_set - allowed_names
        ):
            raise ValueError("an mllp:// destination takes only address, hl7, tls and timeout_s")

    def _validate_web_options(self) -> None:
        url = urlsplit(self.address)
        if url.username or url.password:
            raise ValueError(
                "take the credentials out of the URL, which is logged: set username and password"
            )
        if not re.fullmatch(r"[!-~]+", self.address) or not url.hostname or url.port == 0 or url.query:
            raise ValueError("write the DICOMweb root as a plain URL, such as https://pacs.example/dicom-web")
        if self.commitment or self.retrieve in ("c-get", "c-move"):
            raise ValueError("commitment, c-get and c-move need an address of the form AET@HOST:PORT")
        if self.tls and url.scheme != "https":
            raise ValueError("tls is set, so the URL must start with https://")
        if (self.username is None) != (self.password is None) or (self.username and self.token):
            raise ValueError("set username and password together, or else a token")
        if self.token and not re.fullmatch(r"[!-~]+", self.token.get_secret_value()):
            raise ValueError("the token contains a space, a line break or a character outside ASCII")

    @property
    def is_web(self) -> bool:
        return self.address.lower().startswith(("http://", "https://"))

    @property
    def is_hl7(self) -> bool:
        return self.address.lower().startswith(MLLP_PREFIX)

    @property
    def accepts_rejection_notes(self) -> bool:
        """Whether a result can be withdrawn from this destination. An LIS gets the note as an HL7 message."""
        return self.rejection_notes or self.is_hl7

    def is_sender(self, calling_ae: str, address: str) -> bool:
        """Return whether an instance that was recorded with `calling_ae` and `address` came from here.

        A host name cannot be compared with an IP address without DNS, so then the AE title alone decides.
        """
        if self.is_web or self.is_hl7:
            return address == self.address
        ae_title, host, _ = DicomAddress.from_text(self.address)
        expected_ip, sender_ip = _parse_ip(host), _parse_ip(address)
        return calling_ae == ae_title and (
            address == host or (bool(sender_ip) and expected_ip in (None, sender_ip))
        )


def _parse_ip(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text.removeprefix("::ffff:"))
    except ValueError:
        return None
