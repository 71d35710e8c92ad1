//! `HOST:PORT` addresses and `tidelog://` URLs. They are kept as given and resolved at every use.

use std::net::{Ipv6Addr, SocketAddr};

use log_segment::{Error, ErrorKind, Result, is_url};

const SCHEME: &str = "tidelog://";

/// The addresses in `tidelog://HOST:PORT[,HOST:PORT...]`.
pub(crate) fn parse_url(url: &str) -> Result<Vec<String>> {
    if !is_url(url) {
        let message =
            format!("{url:?} is not a cluster's URL: write {SCHEME}HOST:PORT[,HOST:PORT...]");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let mut addresses: Vec<String> = Vec::new();
    for address in url[SCHEME.len()..].trim_end_matches('/').split(',').map(str::trim) {
        host(address)?;
        if !addresses.iter().any(|known| known == address) {
            addresses.push(address.to_owned());
        }
    }
    Ok(addresses)
}

/// The host part of `HOST:PORT`, after checking the whole address.
pub(crate) fn host(address: &str) -> Result<&str> {
    let is_name = |host: &str| {
        (1..=253).contains(&host.len())
            && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b))
    };
    let is_port = |port: &str| !port.starts_with('+') && port.parse::<u16>().is_ok();
    let parsed =
        address.rsplit_once(':').filter(|(_, port)| is_port(port)).and_then(|(host, _)| match host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
        {
            Some(inner) => inner.parse::<Ipv6Addr>().is_ok().then_some(inner),
            None => is_name(host).then_some(host),
        });
    parsed.ok_or_else(|| {
        let message = format!(
            "{address:?} is not an address: write HOST:PORT, such as 127.0.0.1:7001 or [::1]:7001"
        );
        Error::new(ErrorKind::InvalidInput, message)
    })
}

/// Refuses plain text that would leave this machine.
pub(crate) fn require_loopback(address: &str, resolved: &[SocketAddr]) -> Result<()> {
    if resolved.iter().all(|socket| socket.ip().to_canonical().is_loopback()) {
        return Ok(());
    }
    let message = format!(
        "{address} is not a loopback address: give --tls-ca, --tls-cert and --tls-key, \
         or --insecure to go without encryption and authentication"
    );
    Err(Error::new(ErrorKind::InvalidInput, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_lists_each_address_once() {
        let addresses = parse_url("TIDELOG://a.test:1, [::1]:2,a.test:1/").unwrap();
        assert_eq!(addresses, ["a.test:1", "[::1]:2"]);
        assert_eq!(host("[::1]:2").unwrap(), "::1");
    }

    #[test]
    fn malformed_urls_are_refused() {
        for url in [
            "a:1",
            "é",
            "tidelog://",
            "tidelog://a",
            "tidelog://a:70000",
            "tidelog://::1:5",
            "tidelog://a:1,",
            "tidelog://a\n:1",
            "tidelog://:1",
            "tidelog://a:1/path",
        ] {
            assert_eq!(parse_url(url).unwrap_err().kind(), ErrorKind::InvalidInput, "{url:?}");
        }
    }

    #[test]
    fn one_outside_address_among_the_results_needs_tls() {
        let [local, mapped, outside] =
            ["127.0.0.2:1", "[::ffff:127.0.0.1]:1", "192.0.2.1:1"].map(|a| a.parse().unwrap());
        assert!(require_loopback("a:1", &[local, mapped]).is_ok());
        let error = require_loopback("a:1", &[local, outside]).unwrap_err();
        assert!(error.to_string().contains("--insecure"));
    }
}
