//! One PKCS#11 library: finding a token and a key in it, again whenever they have been away.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error, RvError};
use cryptoki::object::{Attribute, ObjectClass, ObjectHandle};
use cryptoki::session::Session;
use cryptoki::slot::{Slot, TokenInfo};
use etsi_client::tls::SignerError;
use qkdkem_supply::settings::TokenUri;

use super::failure::{explain, failure, missing};
use super::pin::{Access, Logins, Pin};

/// A restart logs out of the library's other tokens too, so it is not done more often than this.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Library {
    pkcs11: Pkcs11,
    started: Option<Instant>,
    /// Sessions are kept, since a login can take a token longer than a signature.
    sessions: HashMap<TokenUri, (Session, Option<Pin>)>,
    logins: Logins,
}

impl Library {
    pub(super) fn load(path: &Path) -> Result<Self, Error> {
        Ok(Self {
            pkcs11: Pkcs11::new(path)?,
            started: None,
            sessions: HashMap::new(),
            logins: Logins::default(),
        })
    }

    pub(super) fn with_key<T>(
        &mut self,
        access: &Access,
        work: impl Fn(&Session, ObjectHandle) -> Result<T, Error>,
    ) -> Result<T, SignerError> {
        if let Some(started) = self.started {
            let outcome = self.attempt(access, &work);
            if outcome.is_ok() || started.elapsed() < RESTART_INTERVAL {
                return outcome;
            }
        }
        // Many libraries look for tokens only when they start.
        self.restart().map_err(explain)?;
        self.attempt(access, &work)
    }

    fn restart(&mut self) -> Result<(), Error> {
        self.sessions.clear();
        if self.started.take().is_some() {
            // If this fails, the library is still running.
            let _ = self.pkcs11.clone().finalize();
        }
        match self
            .pkcs11
            .initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK))
        {
            Ok(()) | Err(Error::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => {}
            Err(error) => return Err(error),
        }
        self.started = Some(Instant::now());
        Ok(())
    }

    /// A session is kept only if it has worked.
    fn attempt<T>(
        &mut self,
        access: &Access,
        work: impl Fn(&Session, ObjectHandle) -> Result<T, Error>,
    ) -> Result<T, SignerError> {
        let Access { key, pin } = access;
        let kept = self.sessions.remove(&key.uri);
        let (slot, token) = self.find_token(&key.uri)?;
        let session = match kept {
            Some((session, used)) if used == *pin => session,
            other => {
                // A token checks no PIN while we are logged in, and a reload must learn of a wrong one.
                if let Some((session, _)) = other {
                    let _ = session.logout();
                }
                let session = self.pkcs11.open_ro_session(slot).map_err(explain)?;
                self.logins.log_in(&session, &token, access)?;
                session
            }
        };
        let outcome = work(&session, find_key(&session, &key.uri)?).map_err(explain)?;
        self.sessions
            .insert(key.uri.clone(), (session, pin.clone()));
        Ok(outcome)
    }

    fn find_token(&self, uri: &TokenUri) -> Result<(Slot, TokenInfo), SignerError> {
        let is_named = |token: &TokenInfo| {
            let facts = [
                (&uri.token, token.label()),
                (&uri.manufacturer, token.manufacturer_id()),
                (&uri.model, token.model()),
                (&uri.serial, token.serial_number()),
            ];
            let agrees = |(named, fact): (&Option<Vec<u8>>, &str)| {
                named.as_ref().is_none_or(|it| it == fact.as_bytes())
            };
            token.token_initialized() && facts.into_iter().all(agrees)
        };
        let slots = self.pkcs11.get_slots_with_token().map_err(explain)?;
        let tokens = slots
            .into_iter()
            .filter_map(|slot| Some((slot, self.pkcs11.get_token_info(slot).ok()?)));
        let mut named = tokens.filter(|(_, token)| is_named(token));
        match (named.next(), named.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => Err(missing()),
            // The PIN must not be tried on another token.
            _ => Err(failure(
                "the URI in `key` fits several PKCS#11 tokens",
                "add token= or serial= to it",
            )),
        }
    }
}

fn find_key(session: &Session, uri: &TokenUri) -> Result<ObjectHandle, SignerError> {
    let mut template = vec![Attribute::Class(ObjectClass::PRIVATE_KEY)];
    template.extend(uri.object.clone().map(Attribute::Label));
    template.extend(uri.id.clone().map(Attribute::Id));
    match session.find_objects(&template).map_err(explain)?[..] {
        [only] => Ok(only),
        [] => Err(failure(
            "the PKCS#11 token has no such private key",
            "check object= and id= in `key`",
        )),
        _ => Err(failure(
            "the URI in `key` fits several private keys",
            "add object= or id= to it",
        )),
    }
}
