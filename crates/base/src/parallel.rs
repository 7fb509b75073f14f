//! One thread for each item, so that a slow GPU does not delay the others.

use std::panic::resume_unwind;
use std::thread;

/// Returns the results in the order of `items`. The first item runs on the calling thread.
pub fn run_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    let mut items = items.into_iter();
    let Some(first) = items.next() else {
        return Vec::new();
    };
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = items.map(|item| scope.spawn(move || work(item))).collect();
        let others = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        std::iter::once(work(first)).chain(others).collect()
    })
}
