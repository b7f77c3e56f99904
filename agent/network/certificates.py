"""The certificate authorities that SSL_CERT_FILE and SSL_CERT_DIR name."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.errors import UsageError

LARGEST_BUNDLE = 10_000_000
_PEM = re.compile(rb"-----BEGIN ((?:TRUSTED |X509 )?CERTIFICATE)-----[^-]+-----END \1-----")


@dataclass(frozen=True)
class Certificates:
    file: Path | None = None
    folders: tuple[Path, ...] = ()

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "Certificates":
        file, folders = variables.get("SSL_CERT_FILE"), variables.get("SSL_CERT_DIR", "")
        listed = filter(None, folders.split(os.pathsep))  # as OpenSSL reads it
        return cls(_path(file) if file else None, tuple(map(_path, listed)))

    @property
    def are_set(self) -> bool:
        return bool(self.file or self.folders)

    def check(self, *, needed: bool) -> None:
        """A missing folder is an error only where there is nothing else to verify a server with."""
        if fault := self._file_fault() if self.file else needed and self.folder_fault():
            raise UsageError(fault)

    def fault(self) -> str | None:
        return self._file_fault() or self.folder_fault()

    def folder_fault(self) -> str | None:
        if not self.folders or any(map(os.path.isdir, self.folders)):
            return None
        named = os.pathsep.join(map(str, self.folders))
        return f"SSL_CERT_DIR names {named}, which is not a folder. Correct it, or unset it."

    def advice(self) -> str:
        """Say what to do when a server's certificate could not be verified."""
        if fault := self.fault():
            return fault
        if self.file:
            return f"Check that SSL_CERT_FILE ({self.file}) holds the authority that signed it."
        if self.folders:
            return "Check that SSL_CERT_DIR holds its authority, and run `openssl rehash` there."
        return "If your site has its own certificate authority, name its file in SSL_CERT_FILE."

    def pem(self) -> bytes:
        """Join every certificate that can be read, for a library that takes one bundle."""
        paths = [self.file] if self.file else []
        for folder in self.folders:
            with suppress(OSError):
                paths += filter(Path.is_file, folder.iterdir())
        found: dict[bytes, None] = {}
        for path in paths:
            with suppress(OSError):
                found |= dict.fromkeys(one[0] + b"\n" for one in _PEM.finditer(_read(path)))
        return b"".join(found)

    def _file_fault(self) -> str | None:
        if not self.file:
            return None
        named = f"SSL_CERT_FILE names {self.file}"
        if os.path.isdir(self.file):  # noqa: PTH112
            return f"{named}, which is a folder. Name a folder in SSL_CERT_DIR."
        try:
            if _PEM.search(_read(self.file)):
                return None
        except OSError as error:
            return f"{named}, which cannot be read ({error.strerror}). Correct it, or unset it."
        return (
            f"{named}, which holds no certificate in PEM form. "
            "To convert one from DER, use `openssl x509 -inform der`."
        )


def _path(text: str) -> Path:
    """No shell has expanded a `~` in `.env`."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(LARGEST_BUNDLE)
