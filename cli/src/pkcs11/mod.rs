//! Signing with a KME's client key that is in a PKCS#11 token.
//!
//! Each PKCS#11 library is loaded once, and is called only from a thread of its own. So a token
//! that hangs holds up nothing but the connections that need it.

mod failure;
mod library;
mod pin;
mod signature;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use etsi_client::tls::{Hash, Scheme, Signer, SignerError};
use qkdkem_supply::settings::TokenKey;

use self::failure::failure;
use self::library::Library;
use self::pin::Access;

/// How long a signature may take, with its wait for others and a login.
const PATIENCE: Duration = Duration::from_secs(10);

/// The queue of each library's thread, by the library's real path.
static QUEUES: Mutex<BTreeMap<PathBuf, Sender<Job>>> = Mutex::new(BTreeMap::new());

type Job = Box<dyn FnOnce(&mut Library) + Send>;

struct TokenSigner {
    access: Arc<Access>,
    queue: Sender<Job>,
}

/// Loads the key's library. The token itself need not be there yet.
pub(crate) fn open(key: &TokenKey, pin: Option<&str>) -> Result<Box<dyn Signer>, String> {
    let queue = queue(&key.module).map_err(|cause| {
        let fix = "name the PKCS#11 library that came with the token";
        format!("cannot load {}: {cause:#}; {fix}", key.module.display())
    })?;
    let access = Arc::new(Access {
        key: key.clone(),
        pin: pin.map(|pin| pin.to_owned().into()),
    });
    Ok(Box::new(TokenSigner { access, queue }))
}

fn queue(module: &Path) -> anyhow::Result<Sender<Job>> {
    let path = module.canonicalize()?;
    let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(queue) = queues.get(&path) {
        return Ok(queue.clone());
    }
    let mut library = Library::load(&path)?;
    let (queue, jobs) = mpsc::channel::<Job>();
    let work = move || jobs.into_iter().for_each(|job| job(&mut library));
    thread::Builder::new().name("pkcs11".into()).spawn(work)?;
    Ok(queues.entry(path).or_insert(queue).clone())
}

impl Signer for TokenSigner {
    fn sign(&self, scheme: Scheme, hash: Hash, message: &[u8]) -> Result<Vec<u8>, SignerError> {
        let (access, message, asked) = (self.access.clone(), message.to_vec(), Instant::now());
        let (reply, signed) = mpsc::channel();
        // Either send fails only if the other end has given up.
        let _ = self.queue.send(Box::new(move |library| {
            if asked.elapsed() < PATIENCE {
                let sign =
                    |session: &_, handle| signature::make(session, handle, scheme, hash, &message);
                let _ = reply.send(library.with_key(&access, sign));
            }
        }));
        signed.recv_timeout(PATIENCE).unwrap_or_else(|_| {
            let problem = format_args!("the PKCS#11 token has not answered for {PATIENCE:?}");
            Err(failure(
                problem,
                "check the token, and restart the agent if it stays so",
            ))
        })
    }
}
