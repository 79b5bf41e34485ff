//! Summaries of samples. They assume nothing about the distribution: timings have long tails.

use serde::Serialize;

/// A quantile is given only if at least this many samples lie beyond it.
const TAIL_SAMPLES: usize = 10;

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Summary {
    pub(crate) median: f64,
    /// The median's 95% confidence interval. It takes six samples.
    pub(crate) interval: Option<[f64; 2]>,
    pub(crate) mean: f64,
    pub(crate) deviation: Option<f64>,
    pub(crate) p90: Option<f64>,
    pub(crate) p99: Option<f64>,
}

impl Summary {
    /// `None` if there are no values.
    pub(crate) fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let count = values.len();
        let last = count.checked_sub(1)?;
        let mean = values.iter().sum::<f64>() / count as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let tail = |beyond: usize| (beyond >= TAIL_SAMPLES).then(|| values[last - beyond]);
        Some(Self {
            median: f64::midpoint(values[last / 2], values[count / 2]),
            interval: interval_index(count).map(|index| [values[index], values[last - index]]),
            mean,
            deviation: (last > 0).then(|| (squares / last as f64).sqrt()),
            p90: tail(count / 10),
            p99: tail(count / 100),
        })
    }

    /// The median and its interval, for a person.
    pub(crate) fn text(&self) -> String {
        let median = rounded(self.median);
        match self.interval.map(|ends| ends.map(rounded)) {
            Some([low, high]) => format!("{median} ({low} to {high})"),
            None => median,
        }
    }

    /// A clause with both 99th percentiles of times, if there are enough samples.
    pub(crate) fn tail_against(&self, other: &Self) -> String {
        let both = self.p99.map(rounded).zip(other.p99.map(rounded));
        let clause = |(ours, theirs)| format!("; 99th percentile {ours} against {theirs} ms");
        both.map(clause).unwrap_or_default()
    }
}

/// The greatest `k` for which at most `k` of the samples lie below the true median with a
/// probability of 2.5% or less. Their number is binomial.
fn interval_index(count: usize) -> Option<usize> {
    // In logarithms, since 2^-count underflows.
    let mut term = -(count as f64) * std::f64::consts::LN_2;
    let mut sum = 0.0;
    (0..count)
        .take_while(|&k| {
            sum += term.exp();
            term += ((count - k) as f64 / (k + 1) as f64).ln();
            sum <= 0.025
        })
        .last()
}

/// Three significant digits, or all of a larger number's.
pub(crate) fn rounded(value: f64) -> String {
    let decimals = match value.is_normal() {
        true => (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize,
        false => 0,
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(count: u32) -> Summary {
        Summary::of((1..=count).rev().map(f64::from).collect()).unwrap()
    }

    #[test]
    fn intervals_are_those_of_the_sign_test() {
        assert_eq!(ranks(5).interval, None);
        assert_eq!(ranks(6).interval, Some([1.0, 6.0]));
        assert_eq!(ranks(20).interval, Some([6.0, 15.0]));
        assert_eq!(ranks(100).interval, Some([40.0, 61.0]));
        assert_eq!(ranks(10_000).interval, Some([4902.0, 5099.0]));
    }

    #[test]
    fn a_tail_needs_ten_samples_beyond_it() {
        assert_eq!((ranks(99).p90, ranks(100).p90), (None, Some(90.0)));
        assert_eq!((ranks(999).p99, ranks(1000).p99), (None, Some(990.0)));
    }

    #[test]
    fn centre_and_spread() {
        assert!(Summary::of(Vec::new()).is_none());
        assert_eq!((ranks(1).median, ranks(1).deviation), (1.0, None));
        assert_eq!((ranks(4).median, ranks(4).mean), (2.5, 2.5));
        assert_eq!(ranks(3).deviation, Some(1.0));
        assert_eq!(ranks(6).text(), "3.50 (1.00 to 6.00)");
        assert_eq!(
            [0.0, 0.012345, -1.5, 12345.6].map(rounded),
            ["0", "0.0123", "-1.50", "12346"]
        );
    }
}
