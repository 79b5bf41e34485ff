//! Logging in to a token, without ever locking it.
//!
//! A refused PIN is noted beside the agent's socket, where a restarted agent and the doctor find
//! it. The note is an empty file, named by a hash of the token and the PIN.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use cryptoki::error::{Error, RvError};
use cryptoki::session::{Session, UserType};
use cryptoki::slot::TokenInfo;
use cryptoki::types::AuthPin;
use etsi_client::tls::SignerError;
use qkdkem_supply::settings::TokenKey;
use zeroize::Zeroizing;

use super::failure::{explain, failure, locked};

pub(super) type Pin = Zeroizing<String>;

/// What it takes to use a key.
pub(super) struct Access {
    pub(super) key: TokenKey,
    pub(super) pin: Option<Pin>,
}

#[derive(Default)]
pub(super) struct Logins {
    /// The notes that could not be written.
    unwritten: HashSet<PathBuf>,
}

impl Logins {
    pub(super) fn log_in(
        &mut self,
        session: &Session,
        token: &TokenInfo,
        access: &Access,
    ) -> Result<(), SignerError> {
        use RvError::{PinIncorrect, PinInvalid, PinLenRange, UserAlreadyLoggedIn};
        let pin = match &access.pin {
            Some(pin) => pin.as_str(),
            None if !token.login_required() => return Ok(()),
            None => {
                return Err(failure(
                    "the PKCS#11 token needs a PIN",
                    "put it in a file, and set `password_file`",
                ));
            }
        };
        let notes = access.key.socket.with_added_extension("refused-pins");
        let named = Zeroizing::new([token.serial_number(), token.label(), pin].join("\0"));
        let note = notes.join(hex::encode(digest(&SHA256, named.as_bytes())));
        let unreadable = |error| {
            let problem = format_args!(
                "cannot tell whether the PKCS#11 token has refused this PIN before: {}: {error}",
                notes.display()
            );
            failure(problem, "run this as the agent's user or as root")
        };

        if token.user_pin_locked() {
            return Err(locked());
        } else if self.unwritten.contains(&note) || note.try_exists().map_err(unreadable)? {
            return Err(refused(&notes, !self.unwritten.contains(&note)));
        } else if token.user_pin_final_try() {
            let problem = "one more wrong PIN would lock the PKCS#11 token, so none is tried";
            return Err(failure(problem, "log in to it once with its own tools"));
        }
        match session.login(UserType::User, Some(&AuthPin::from(pin))) {
            Ok(()) | Err(Error::Pkcs11(UserAlreadyLoggedIn, _)) => Ok(()),
            Err(Error::Pkcs11(PinIncorrect | PinInvalid | PinLenRange, _)) => {
                let is_noted = make_dir(&notes)
                    .and_then(|()| File::create_new(&note))
                    .is_ok();
                self.unwritten.extend((!is_noted).then_some(note));
                Err(refused(&notes, is_noted))
            }
            Err(error) => Err(explain(error)),
        }
    }
}

fn refused(notes: &Path, is_noted: bool) -> SignerError {
    let (problem, notes) = ("the PKCS#11 token refused the PIN", notes.display());
    match is_noted {
        true => failure(
            format_args!("{problem}, which is not tried again"),
            format_args!("correct `password_file`, or if that PIN is right by now, remove {notes}"),
        ),
        false => failure(
            format_args!("{problem}, and that cannot be noted in {notes}"),
            "correct `password_file` before you run this again, or the token may lock",
        ),
    }
}

/// Only its owner can list it, since a wrong PIN may be close to the right one.
fn make_dir(notes: &Path) -> io::Result<()> {
    if !notes.exists() {
        let parent = notes.parent().unwrap_or(notes);
        fs::create_dir_all(parent)?;
        DirBuilder::new().mode(0o700).create(notes)?;
        // The agent must see what root's doctor has noted. Other users cannot give a file away.
        let _ = lchown(notes, Some(parent.metadata()?.uid()), None);
    }
    Ok(())
}
