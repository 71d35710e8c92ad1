//! `HOST:PORT` addresses and `tidelog://` URLs. They are kept as given and resolved at every use.

use std::net::{Ipv6Addr, SocketAddr};

use log_segment::{Error, ErrorKind, Result, is_url};

use crate::topics::admin::check_name;

const SCHEME: &str = "tidelog://";

/// What `tidelog://HOST:PORT[,HOST:PORT...][/TOPIC[/N]]` names. Unstable.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Url {
    pub addresses: Vec<String>,
    pub topic: Option<String>,
    pub partition: Option<u32>,
}

#[doc(hidden)]
impl Url {
    pub fn parse(url: &str) -> Result<Self> {
        let invalid = |problem: &str| {
            let message = format!(
                "{url:?} {problem}: write {SCHEME}HOST:PORT[,HOST:PORT...], and then /TOPIC or \
                 /TOPIC/N for a topic or one of its partitions"
            );
            Error::new(ErrorKind::InvalidInput, message)
        };
        if !is_url(url) {
            return Err(invalid("is not a cluster's URL"));
        }
        let mut parts = url[SCHEME.len()..].trim_end_matches('/').splitn(3, '/');
        let mut addresses: Vec<String> = Vec::new();
        for address in parts.next().unwrap_or_default().split(',').map(str::trim) {
            host(address)?;
            if !addresses.iter().any(|known| known == address) {
                addresses.push(address.to_owned());
            }
        }
        let topic = parts.next().map(|name| check_name(name).map(|()| name.into())).transpose()?;
        let number = |text: &str| text.parse().ok().filter(|_| !text.starts_with('+'));
        let partition = parts
            .next()
            .map(|text| number(text).ok_or_else(|| invalid("ends in no partition's number")));
        Ok(Self { addresses, topic, partition: partition.transpose()? })
    }

    /// The URL of the cluster alone.
    pub fn cluster(&self) -> String {
        format!("{SCHEME}{}", self.addresses.join(","))
    }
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
        let addresses = Url::parse("TIDELOG://a.test:1, [::1]:2,a.test:1/").unwrap().addresses;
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
            "tidelog://a:1/a b",
            "tidelog://a:1/..",
            "tidelog://a:1/topic/x",
            "tidelog://a:1/topic/1/2",
            "tidelog://a:1//1",
        ] {
            assert_eq!(Url::parse(url).unwrap_err().kind(), ErrorKind::InvalidInput, "{url:?}");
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
