//! Makes a board of the jobs for each interval, from their analyses and the totals of the interval before.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use super::{
    ports,
    ranks::{Stretch, Totals},
};
use crate::{
    analysis::{Analysis, Report, jobs::Weight},
    host,
    output::top::{Board, JobRow, RankRow},
    trace::{Call, Time},
};

const MAX_ENDED: usize = 16;

/// What capture knows, and no record holds.
#[derive(Default)]
pub struct Moment {
    pub now: Time,
    pub in_flight: Vec<Call>,
    /// When the latest reading of the ports began that has ended.
    pub ports_read: Option<Time>,
}

#[derive(Default)]
pub struct Meter {
    /// When the interval began, and the totals of each pid then.
    since: Time,
    totals: HashMap<u32, Totals>,
    /// For so long, a job that has ended with a finding stays on the board. Any other is on just one more.
    linger: Duration,
    /// The jobs that have ended, each with the time of that.
    ended: Vec<(Time, JobRow, Vec<RankRow>)>,
    /// Of the interval that is being ended.
    next: (Board, HashMap<u32, Totals>),
}

impl Meter {
    pub fn new(since: Time, linger: Duration) -> Self {
        Self {
            since,
            linger,
            ..Self::default()
        }
    }

    fn rows(
        &mut self,
        (analysis, report): (&Analysis, &Arc<Report>),
        moment: &Moment,
        is_final: bool,
    ) -> (JobRow, Vec<RankRow>) {
        let ranks = analysis.ranks_now(self.since, moment.now, &moment.in_flight);
        let stretch = Stretch {
            report,
            ranks: &ranks,
            before: &self.totals,
            since: self.since,
            now: moment.now,
            is_final,
        };
        (self.next.1).extend(ranks.iter().map(|it| (it.pid, stretch.totals(it))));
        (
            stretch.job(),
            ranks.iter().map(|it| stretch.rank(it)).collect(),
        )
    }

    /// Puts a job that has ended on the next board.
    pub fn add_ended(&mut self, analysis: &Analysis, report: &Arc<Report>, now: Time) {
        let moment = Moment {
            now,
            ..Moment::default()
        };
        let (job, ranks) = self.rows((analysis, report), &moment, true);
        (self.ended).drain(..self.ended.len().saturating_sub(MAX_ENDED - 1));
        self.ended.push((now, job, ranks));
    }

    /// Puts a job that runs on the next board, unless it is no job of ranks.
    pub fn add(&mut self, name: Option<&str>, analysis: &mut Analysis, moment: &Moment) {
        let report = Arc::new(analysis.report_so_far(moment.now).of_job(name));
        let (job, ranks) = self.rows((analysis, &report), moment, false);
        if ranks.is_empty() && Weight::of(&report) <= Weight::Tool {
            return;
        }
        let (board, length) = (&mut self.next.0, moment.now.since(self.since));
        board.jobs.push(job);
        board.ranks.extend(ranks);
        for port in analysis.ports() {
            let mut known = board.ports.iter();
            if !known.any(|it| (it.device.as_str(), it.port) == (port.device, port.port)) {
                (board.ports).push(ports::row(&port, moment.ports_read, moment.now, length));
            }
        }
    }

    /// Ends the interval.
    pub fn take_board(&mut self, now: Time) -> Board {
        let (mut board, totals) = std::mem::take(&mut self.next);
        (board.time, board.host) = (now, host::identity().0);
        board.interval_ns = now.0.saturating_sub(self.since.0);
        (self.since, self.totals) = (now, totals);
        self.ended.retain(|(time, job, ranks)| {
            board.jobs.push(job.clone());
            board.ranks.extend_from_slice(ranks);
            !job.report.findings.is_empty() && now.since(*time) < self.linger
        });
        board.jobs.sort_by_key(|it| Reverse(Weight::of(&it.report)));
        (board.ports).sort_by(|a, b| (&a.device, a.port).cmp(&(&b.device, b.port)));
        board
    }
}
