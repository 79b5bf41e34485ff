//! Each address of a KME: reaching it, TLS both ways, its distance and its latency.

use std::fmt::Display;
use std::time::{Duration, Instant};

use etsi_client::tls::CertificateInfo;
use etsi_client::v004::StreamId;
use etsi_client::{Error, ErrorKind, LinkInfo, v004, v014};
use qkdkem_supply::settings::KmeSettings;

use super::access::{Access, deadline};
use super::obstacle;
use super::report::{Problem, Report, Verdict, millis};

/// A longer round trip suggests that the KME is not in this building.
const FAR_ROUND_TRIP: Duration = Duration::from_millis(5);
/// Behind a local proxy or tunnel, only the TLS handshake shows the distance.
const FAR_CONNECTION: Duration = Duration::from_millis(200);
/// A slow connection is timed up to this often, so that one hiccup raises no alarm.
const SAMPLES: usize = 3;

/// What the checks need of either API's address.
pub(super) trait Address: Clone + Display {
    type Client;
    /// How many KME calls one end of a handshake waits for.
    const CALLS: u32;

    fn client(&self, access: &Access<'_>) -> Result<Self::Client, Error>;
    async fn connect(client: &Self::Client, deadline: Instant) -> Result<LinkInfo, Error>;
    /// A call that costs no key, and succeeds if the KME accepts us.
    async fn greet(client: &Self::Client, access: &Access<'_>) -> Result<(), Error>;
}

impl Address for v014::Address {
    type Client = v014::Client;
    const CALLS: u32 = 1;

    fn client(&self, access: &Access<'_>) -> Result<Self::Client, Error> {
        let credentials = access
            .credentials
            .expect("settings for ETSI 014 have credentials");
        v014::Client::new(self, credentials, access.token)
    }

    async fn connect(client: &Self::Client, deadline: Instant) -> Result<LinkInfo, Error> {
        client.connect(deadline).await
    }

    async fn greet(client: &Self::Client, access: &Access<'_>) -> Result<(), Error> {
        match client
            .status(access.peers[0], deadline(access.settings))
            .await
        {
            // Any other HTTP error shows that the KME accepts us, and `peers` reports it.
            Err(error) if error.kind() == ErrorKind::Refused || error.status().is_none() => {
                Err(error)
            }
            Err(error) if matches!(error.status(), Some(502 | 504)) => Err(error),
            _ => Ok(()),
        }
    }
}

impl Address for v004::Address {
    type Client = v004::Client;
    const CALLS: u32 = 2;

    fn client(&self, access: &Access<'_>) -> Result<Self::Client, Error> {
        v004::Client::new(self, access.credentials)
    }

    async fn connect(client: &Self::Client, deadline: Instant) -> Result<LinkInfo, Error> {
        client.connect(deadline).await
    }

    async fn greet(client: &Self::Client, access: &Access<'_>) -> Result<(), Error> {
        client
            .close(StreamId([0; 16]), deadline(access.settings))
            .await
            .map(drop)
    }
}

/// The addresses that work, unless none does. One that fails is a warning while another works.
pub(super) async fn working<A: Address>(
    addresses: &[A],
    access: &Access<'_>,
    report: &mut Report,
) -> Option<Vec<A>> {
    let (mut working, mut failures) = (Vec::new(), Vec::new());
    for address in addresses {
        match examine(address, access, report).await {
            Ok(()) => working.push(address.clone()),
            Err(failure) => failures.push((address, failure)),
        }
    }
    let verdict = if working.is_empty() {
        Verdict::Failed
    } else {
        Verdict::Warning
    };
    for (address, Failure(check, mut problem)) in failures {
        if addresses.len() > 1 {
            problem.0 = format!("{address}: {}", problem.0);
        }
        report.problem(check, verdict, problem);
    }
    Some(working).filter(|working| !working.is_empty())
}

/// The check that an address failed, and why.
struct Failure(&'static str, Problem);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let check = match error.kind() {
            ErrorKind::Config | ErrorKind::Refused => "credentials",
            ErrorKind::Untrusted => "tls",
            _ => "reach",
        };
        Self(check, error.into())
    }
}

impl Failure {
    /// A failed TLS handshake does not say what the KME lacks, so `find` looks for the cause.
    fn diagnosed(error: Error, find: impl FnOnce() -> Option<Problem>) -> Self {
        let is_unexplained = match error.kind() {
            ErrorKind::Unreachable | ErrorKind::BadReply => true,
            // Our verdict on a certificate that we could read says enough.
            ErrorKind::Untrusted => error.certificate().is_none(),
            _ => false,
        };
        match is_unexplained.then(find).flatten() {
            Some(problem) => Self("tls", problem),
            None => error.into(),
        }
    }
}

async fn examine<A: Address>(
    address: &A,
    access: &Access<'_>,
    report: &mut Report,
) -> Result<(), Failure> {
    let client = address.client(access)?;
    let connect = async || timed(A::connect(&client, deadline(access.settings))).await;
    let (url, deadline) = (address.to_string(), || deadline(access.settings));
    let (link, mut connecting) = match connect().await {
        Ok(connected) => connected,
        Err(error) if is_cut_off(&error) && needs_small_hello(address, access).await => {
            let cause = format!(
                "the KME at {address} fails on a TLS hello with a post-quantum key share, \
                 and answers a smaller one"
            );
            let fix = format!(
                "update the KME or the firewall in front of it, or else set classical_tls = true \
                 under [{}], which leaves this link without post-quantum key exchange",
                access.settings.section()
            );
            return Err(Failure("tls", Problem::new(cause, fix)));
        }
        Err(error) => {
            return Err(Failure::diagnosed(error, || {
                obstacle::find(&url, deadline())
            }));
        }
    };
    report.ok("reach", format!("{address} answers from {}", link.remote));
    describe_tls(&link, report);

    // Over 014 the first call opens a connection of its own, so the second is the one to time.
    A::greet(&client, access)
        .await
        .map_err(|error| Failure::diagnosed(error, || obstacle::find_http2(&url, deadline())))?;
    let ((), calling) = timed(A::greet(&client, access)).await?;
    if link.sent_certificate {
        report.ok("tls", "the KME accepts our certificate");
    } else if link.protocol.is_some() {
        report.warn(
            "tls",
            "the KME answers without having seen our certificate, so it may serve others too",
            "have it require a client certificate in the TLS handshake",
        );
    }

    let mut round_trip = link.round_trip;
    // On loopback, a slow round trip shows only that this machine is busy.
    let is_remote = !link.remote.ip().is_loopback();
    let is_far = |round_trip, connecting| {
        (is_remote && round_trip > FAR_ROUND_TRIP) || connecting > FAR_CONNECTION
    };
    for _ in 1..SAMPLES {
        if is_far(round_trip, connecting) {
            let (again, took) = connect().await?;
            (round_trip, connecting) = (round_trip.min(again.round_trip), connecting.min(took));
        }
    }
    let distance = format!(
        "a round trip takes {} and a connection {}",
        millis(round_trip),
        millis(connecting)
    );
    match is_far(round_trip, connecting) {
        false => report.ok("distance", distance),
        true => report.warn(
            "distance",
            format!("the KME seems far away ({distance}), so keys cross a classical network and are only as safe as that link"),
            "outside a test, keep this host and its KME in one secure site",
        ),
    }
    let first = connecting + A::CALLS * calling;
    check_latency(calling, first, access.settings, report);
    Ok(())
}

/// Whether a connection hung or broke before either end had judged the other's certificate.
fn is_cut_off(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Unreachable)
}

/// Whether a classical hello gets an answer, and the usual one then fails again.
async fn needs_small_hello<A: Address>(address: &A, access: &Access<'_>) -> bool {
    let mut classical = access.settings.clone();
    classical.classical_tls = true;
    let (false, Ok(Some(credentials))) = (access.settings.classical_tls, classical.credentials())
    else {
        return false;
    };
    let small = Access {
        credentials: Some(&credentials),
        peers: Vec::new(),
        ..*access
    };
    let fails = async |access: &Access<'_>| {
        let Ok(client) = address.client(access) else {
            return true;
        };
        let link = A::connect(&client, Instant::now() + access.settings.timeout).await;
        link.is_err_and(|error| is_cut_off(&error))
    };
    !fails(&small).await && fails(access).await
}

fn describe_tls(link: &LinkInfo, report: &mut Report) {
    let Some(certificate) = &link.certificate else {
        let cause = "there is no TLS, so keys travel in clear and the KME is not verified";
        return report.warn("tls", cause, "use tls:// anywhere but in a lab");
    };
    let protocol = link.protocol.unwrap_or("TLS").replace("v1_", " 1.");
    let group = link.group.unwrap_or("an unknown group");
    let CertificateInfo { subject, pin, .. } = certificate;
    let message = format!("verified \"{subject}\" over {protocol} with {group}; its pin is {pin}");
    report.ok("tls", message);
    // The certificate was accepted. If it has expired, only a pin is checked, so that is a warning.
    let what = "the KME's certificate";
    report.expiry(what, certificate.not_after, Verdict::Warning);
}

/// `first` is what a process's first handshake waits for.
fn check_latency(call: Duration, first: Duration, kme: &KmeSettings, report: &mut Report) {
    let timeout = kme.timeout;
    let message = format!(
        "a call takes {}, so a first handshake waits about {} of its {} timeout",
        millis(call),
        millis(first),
        humantime::format_duration(timeout)
    );
    let fix = format!(
        "set timeout = \"{}s\" under [{}]",
        3 * first.as_millis() / 1000 + 1,
        kme.section()
    );
    match first {
        _ if first > timeout => report.fail("latency", message, fix),
        _ if first > timeout / 2 => report.warn("latency", message, fix),
        _ => report.ok("latency", message),
    }
}

async fn timed<T>(call: impl Future<Output = Result<T, Error>>) -> Result<(T, Duration), Error> {
    let started = Instant::now();
    Ok((call.await?, started.elapsed()))
}
