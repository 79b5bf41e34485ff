//! Every decision about time: when a key is renewed, when it ends, and when to try again. Nothing
//! here reads a clock.

use std::fs::File;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::key::Key;

/// Where keys go.
pub(crate) trait Target: Send {
    /// Replaces the key. With `ends_session`, nothing that rests on an earlier one may go on.
    fn install(&mut self, key: &Key, ends_session: bool) -> Result<()>;

    /// Ends the key, and all that rests on it.
    fn withdraw(&mut self) -> Result<()>;

    /// Puts the key back if something else has replaced it, and says whether it had to.
    fn mend(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// This end's WireGuard public key and the other's, if it is an interface.
    fn public_keys(&self) -> Option<[String; 2]> {
        None
    }

    /// Keeps a second process away for as long as the result lives, if the two would fight.
    fn claim(&self) -> Result<Option<File>> {
        Ok(None)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) every: Duration,
    pub(crate) max_age: Duration,
}

/// What has become of WireGuard's session. If one end has dropped it, the other sends into the void
/// for 15 s, unless it is told to drop it too.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Session {
    Shared,
    Dropped,
    /// The other end has been told, and has not confirmed it yet.
    Told,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Expired,
    Mended,
}

/// A target, and the age of its key. Times are those of one clock that runs during a suspend.
pub(crate) struct Keeper {
    target: Box<dyn Target>,
    pub(crate) limits: Limits,
    agreed_at: Option<Duration>,
    session: Session,
    /// Whether the target may still have a key that has ended.
    must_withdraw: bool,
    is_stopped: bool,
}

impl Keeper {
    pub(crate) fn new(target: Box<dyn Target>, limits: Limits) -> Self {
        Self {
            target,
            limits,
            agreed_at: None,
            session: Session::Dropped,
            must_withdraw: true,
            is_stopped: false,
        }
    }

    /// Withdraws the key. If that fails, [`tend`](Self::tend) tries again.
    pub(crate) fn close(&mut self) -> Result<()> {
        (self.agreed_at, self.session, self.must_withdraw) = (None, Session::Dropped, true);
        self.target.withdraw()?;
        self.must_withdraw = false;
        Ok(())
    }

    /// Withdraws the key for good, whatever renewal is under way.
    pub(crate) fn stop(&mut self) -> Result<()> {
        self.is_stopped = true;
        self.close()
    }

    /// Withdraws a key that is too old, or puts back one that was replaced.
    pub(crate) fn tend(&mut self, now: Duration) -> Result<Option<Event>> {
        if self.must_withdraw || self.age(now) >= Some(self.limits.max_age) {
            return self.close().map(|()| Some(Event::Expired));
        }
        if !self.target.mend()? {
            return Ok(None);
        }
        self.session = Session::Dropped;
        Ok(Some(Event::Mended))
    }

    /// Installs a key that both ends have had since `agreed_at`. Returns whether that ended the
    /// session, which it does if either end has dropped it.
    pub(crate) fn install(
        &mut self,
        key: &Key,
        agreed_at: Duration,
        they_dropped: bool,
    ) -> Result<bool> {
        ensure!(!self.is_stopped, "this end is stopping");
        let ends_session = they_dropped || self.has_dropped_session();
        self.target.install(key, ends_session)?;
        (self.agreed_at, self.must_withdraw) = (Some(agreed_at), false);
        if ends_session {
            self.session = Session::Told;
        }
        Ok(ends_session)
    }

    /// Notes that the other end has installed the key too.
    pub(crate) fn confirm(&mut self) {
        if self.session == Session::Told {
            self.session = Session::Shared;
        }
    }

    pub(crate) fn has_dropped_session(&self) -> bool {
        self.session != Session::Shared
    }

    pub(crate) fn age(&self, now: Duration) -> Option<Duration> {
        self.agreed_at.map(|then| now.saturating_sub(then))
    }

    /// How long it is until a new key is needed.
    pub(crate) fn due_in(&self, now: Duration) -> Duration {
        let age = self.age(now).filter(|_| !self.has_dropped_session());
        age.map_or(Duration::ZERO, |age| self.limits.every.saturating_sub(age))
    }

    pub(crate) fn public_keys(&self) -> Option<[String; 2]> {
        self.target.public_keys()
    }
}

/// The rest of the pause before a call, when the last one began `since` ago and `failures` in a row
/// have failed. A call may cost a key, and one of WireGuard's 5 s retries may follow the last.
pub(crate) fn pause(failures: u32, since: Duration) -> Duration {
    Duration::from_secs(1 << failures.saturating_sub(1).min(2)).saturating_sub(since)
}

#[cfg(test)]
mod tests {
    use std::mem;
    use std::sync::{Arc, Mutex};

    use super::*;

    #[derive(Default)]
    struct State {
        calls: Vec<&'static str>,
        is_broken: bool,
        is_reloaded: bool,
    }

    #[derive(Clone, Default)]
    struct Model(Arc<Mutex<State>>);

    impl Model {
        fn note(&self, call: &'static str) -> Result<()> {
            let mut state = self.0.lock().unwrap();
            ensure!(!state.is_broken);
            state.calls.push(call);
            Ok(())
        }

        fn calls(&self) -> Vec<&'static str> {
            mem::take(&mut self.0.lock().unwrap().calls)
        }
    }

    impl Target for Model {
        fn install(&mut self, _: &Key, ends_session: bool) -> Result<()> {
            self.note(if ends_session { "restart" } else { "renew" })
        }

        fn withdraw(&mut self) -> Result<()> {
            self.note("withdraw")
        }

        fn mend(&mut self) -> Result<bool> {
            Ok(mem::take(&mut self.0.lock().unwrap().is_reloaded))
        }
    }

    fn s(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn install(keeper: &mut Keeper, at: u64, they_dropped: bool) -> Result<bool> {
        keeper.install(&Key::new(&[1; 32]), s(at), they_dropped)
    }

    /// With the usual limits, and a key from the second 1000.
    fn open() -> (Keeper, Model) {
        let (model, every, max_age) = (Model::default(), s(120), s(600));
        let mut keeper = Keeper::new(Box::new(model.clone()), Limits { every, max_age });
        keeper.close().unwrap();
        assert_eq!(keeper.due_in(s(0)), s(0));
        install(&mut keeper, 1000, false).unwrap();
        keeper.confirm();
        assert_eq!(model.calls(), ["withdraw", "restart"]);
        (keeper, model)
    }

    #[test]
    fn a_day_takes_a_key_every_two_minutes_and_keeps_its_session() {
        let (mut keeper, model) = open();
        for now in 1001..=1000 + 86_400 {
            assert_eq!(keeper.tend(s(now)).unwrap(), None);
            if keeper.due_in(s(now)).is_zero() {
                install(&mut keeper, now, false).unwrap();
                keeper.confirm();
            }
        }
        assert_eq!(model.calls(), ["renew"; 720]);
    }

    #[test]
    fn a_key_ends_at_its_age_or_at_the_first_look_after_a_suspend() {
        for end in [1600, 1_000_000] {
            let (mut keeper, model) = open();
            assert_eq!(keeper.tend(s(1599)).unwrap(), None);
            assert_eq!(keeper.tend(s(end)).unwrap(), Some(Event::Expired));
            assert_eq!(keeper.tend(s(end + 1)).unwrap(), None);
            install(&mut keeper, end + 2, false).unwrap();
            assert_eq!(model.calls(), ["withdraw", "restart"]);
        }
    }

    #[test]
    fn a_failure_neither_prolongs_a_key_nor_excuses_its_end() {
        let (mut keeper, model) = open();
        model.0.lock().unwrap().is_broken = true;
        assert!(install(&mut keeper, 1500, false).is_err());
        assert!(keeper.tend(s(1600)).is_err());
        model.0.lock().unwrap().is_broken = false;
        assert_eq!(keeper.tend(s(1601)).unwrap(), Some(Event::Expired));
        assert_eq!(model.calls(), ["withdraw"]);
    }

    #[test]
    fn both_ends_drop_a_session_until_that_is_confirmed() {
        let (mut keeper, model) = open();
        assert!(install(&mut keeper, 1001, true).unwrap());
        assert!(install(&mut keeper, 1002, false).unwrap());
        // A reload comes before the confirmation.
        model.0.lock().unwrap().is_reloaded = true;
        assert_eq!(keeper.tend(s(1003)).unwrap(), Some(Event::Mended));
        keeper.confirm();
        assert_eq!(keeper.due_in(s(1003)), s(0));
        assert!(install(&mut keeper, 1004, false).unwrap());
        keeper.confirm();
        assert_eq!(keeper.due_in(s(1004)), s(120));
        assert!(!install(&mut keeper, 1124, false).unwrap());
    }

    #[test]
    fn nothing_is_installed_after_the_stop() {
        let (mut keeper, model) = open();
        keeper.stop().unwrap();
        assert!(install(&mut keeper, 1001, false).is_err());
        assert_eq!(model.calls(), ["withdraw"]);
    }

    #[test]
    fn calls_begin_one_to_four_seconds_apart() {
        let pauses = [0, 1, 2, 3, 4, u32::MAX].map(|failures| pause(failures, s(0)));
        assert_eq!(pauses, [1, 1, 2, 4, 4, 4].map(s));
        assert_eq!([pause(3, s(3)), pause(0, s(120))], [s(1), s(0)]);
    }
}
