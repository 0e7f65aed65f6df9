"""Creates the SSL context of a client transport."""

import re
import ssl

from adktrace.otlp.transport import TlsConfig

_PEM_CERTIFICATE_PATTERN = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def create_ssl_context(config: TlsConfig) -> ssl.SSLContext:
    """Return a context that verifies the server's certificate and host name.

    Raises:
        ValueError: A file in `config` cannot be read or is not valid PEM.
    """
    # Unlike `create_default_context`, this omits VERIFY_X509_STRICT. That flag rejects a private certificate authority
    # without a key usage extension, which other OTLP clients accept.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if config.trust_system_roots:
        context.load_default_certs()
    if config.ca_file:
        try:
            # `cadata` must be ASCII, and a file may have a byte order mark or comments around its certificates.
            certificates = _PEM_CERTIFICATE_PATTERN.findall(config.ca_file.read_bytes())
            context.load_verify_locations(cadata=b"\n".join(certificates).decode())
        except (OSError, ValueError, TypeError) as error:
            raise ValueError(f"{config.ca_file} must be a file of PEM certificates: {error}") from None
    if config.client_certificate_file:
        try:
            # Without `password`, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(config.client_certificate_file, config.client_key_file, password="")
        except OSError as error:
            raise ValueError(
                f"{config.client_certificate_file} must be a PEM certificate with an unencrypted key: {error}"
            ) from None
    return context
