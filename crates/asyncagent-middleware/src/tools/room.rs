//! How much one reply or notice may say.

use super::{
    Scope,
    report::{NOTES, PAGE, Report, TaskMetadata},
};
use crate::driver::TaskView;

/// With this much room, the first task is shown whatever its size.
const ENOUGH: usize = 12_000;
/// About what a report's tags and metadata take.
const OVERHEAD: usize = 400;
const SMALLEST_PAGE: usize = 200;

pub type Shown = Vec<(Report, TaskMetadata)>;

pub struct Room {
    /// `None` if the host has no limit.
    bytes: Option<usize>,
    notes: usize,
    is_unused: bool,
}

/// The page size that lets this many results share one reply.
pub fn share(scope: &Scope<'_>, results: usize) -> usize {
    let room = scope.tasks.conversation().reply_limit.unwrap_or(2 * PAGE);
    (room / results.max(1)).clamp(SMALLEST_PAGE, PAGE)
}

impl Room {
    pub fn of(scope: &Scope<'_>) -> Self {
        Self { bytes: scope.tasks.conversation().reply_limit, notes: NOTES, is_unused: true }
    }

    /// Calls `show` with the largest page up to `page` that fits, and the room for notes. If none
    /// does, the view is left as it was.
    pub fn fit(
        &mut self,
        view: &mut TaskView,
        mut page: usize,
        show: impl Fn(&mut TaskView, usize, &mut usize) -> Shown,
    ) -> Option<Shown> {
        let Some(left) = self.bytes else { return Some(show(view, page, &mut self.notes)) };
        if left <= OVERHEAD {
            return None;
        }
        let must_show = std::mem::take(&mut self.is_unused) && left >= ENOUGH;
        page = page.min(left).max(SMALLEST_PAGE);
        loop {
            let mut tried = view.clone();
            let shown = show(&mut tried, page, &mut { page / 2 });
            let size = |(report, _): &(Report, _)| {
                serde_json::to_vec(report).map_or(0, |json| json.len()) + OVERHEAD
            };
            let size: usize = shown.iter().map(size).sum();
            if size <= left || page == SMALLEST_PAGE && must_show {
                (*view, self.bytes) = (tried, Some(left.saturating_sub(size)));
                return Some(shown);
            }
            if page == SMALLEST_PAGE {
                return None;
            }
            page = (page * left / size * 9 / 10).max(SMALLEST_PAGE);
        }
    }
}
