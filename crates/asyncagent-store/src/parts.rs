//! A thread's row is rewritten at each step, so its large values are kept apart and written once.
//!
//! Metadata, a run's settings, a question and a queued input can each be such a *part*. The row's
//! JSON then has an empty value in its place. Its column `parts` has an item for each such place,
//! in the order of [`Record::visit`], separated by commas: the name of a blob, or nothing.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Weak},
};

use asyncagent_asgi_local::{
    Run, RunQuery, RunSettings, Thread, ThreadQuery,
    store::{Change, Found, FoundRun},
};
use asyncagent_core::{JsonMap, Message, Question, Uuid};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, to_string};

use crate::damage::{Result, Source, unless_damaged};

/// A row of up to this many bytes stays whole. In a longer one, values of over `SMALL` are parts.
const SHORT: usize = 3_000;
const SMALL: usize = 1_000;

pub trait Part: Serialize + Send + Sync + 'static {
    /// Whether the row of a run may have it, and so outlast its place in the thread's.
    const IS_A_RUNS: bool;
    fn empty() -> Arc<Self>;
}

impl Part for JsonMap {
    const IS_A_RUNS: bool = false;
    fn empty() -> Arc<Self> {
        Arc::default()
    }
}

impl Part for [Message] {
    const IS_A_RUNS: bool = false;
    fn empty() -> Arc<Self> {
        Arc::default()
    }
}

impl Part for RunSettings {
    const IS_A_RUNS: bool = true;
    fn empty() -> Arc<Self> {
        Arc::default()
    }
}

impl Part for Question {
    const IS_A_RUNS: bool = true;
    fn empty() -> Arc<Self> {
        Question { id: String::new(), value: Value::Null }.into()
    }
}

pub trait Visitor {
    fn visit<T: Part + ?Sized>(&mut self, place: &mut Arc<T>) -> Result<()>
    where
        Arc<T>: DeserializeOwned;
}

pub trait Record: Clone + Serialize + DeserializeOwned {
    /// What it is to its thread.
    const WHAT: &str;
    /// Its first place is the one that searches match. The order is stored, so it never changes.
    fn visit(&mut self, visitor: &mut impl Visitor) -> Result<()>;
}

impl Record for Run {
    const WHAT: &str = "a run";
    fn visit(&mut self, visitor: &mut impl Visitor) -> Result<()> {
        visitor.visit(&mut self.settings)?;
        self.question.iter_mut().try_for_each(|question| visitor.visit(question))
    }
}

impl Record for Thread {
    const WHAT: &str = "its record";
    fn visit(&mut self, visitor: &mut impl Visitor) -> Result<()> {
        visitor.visit(&mut self.metadata)?;
        for run in self.current.iter_mut().chain(&mut self.last) {
            Arc::make_mut(run).visit(visitor)?;
        }
        self.queue.iter_mut().try_for_each(|(run, input)| {
            Arc::make_mut(run).visit(visitor)?;
            visitor.visit(input)
        })
    }
}

/// Reads a part by its name, as of the same moment as its row.
pub trait Blobs: FnMut(&str) -> Result<Option<Vec<u8>>> {}

impl<F: FnMut(&str) -> Result<Option<Vec<u8>>>> Blobs for F {}

/// A row as it is read.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub thread_id: &'a str,
    pub json: &'a [u8],
    pub parts: Option<&'a str>,
}

/// A part that is in memory, known by its address there.
#[derive(Clone)]
struct Kept {
    address: usize,
    name: String,
    is_a_runs: bool,
}

impl Kept {
    fn new<T: Part + ?Sized>(value: &Arc<T>, name: &str) -> Self {
        Self { address: Arc::as_ptr(value).addr(), name: name.into(), is_a_runs: T::IS_A_RUNS }
    }
}

/// A whole record, and which of its values the store has as parts.
#[derive(Clone)]
pub struct Stored<T> {
    pub record: Arc<T>,
    kept: Vec<Kept>,
}

/// A row to write: its JSON, and its column `parts`.
pub type Columns = (String, Option<String>);

/// What to write for a change that leaves a thread.
pub struct Rows {
    pub stored: Stored<Thread>,
    pub thread: Columns,
    /// One for each of the change's runs.
    pub runs: Vec<Columns>,
    pub new_parts: Vec<(String, String)>,
    pub spent_parts: Vec<String>,
}

trait Held: Any + Send {
    fn is_gone(&self) -> bool;
}

impl<T: Part + ?Sized> Held for Weak<T> {
    fn is_gone(&self) -> bool {
        self.strong_count() == 0
    }
}

/// The parts that anything in this process still holds, which needn't be read again.
#[derive(Default)]
pub struct Parts(Mutex<HashMap<String, Box<dyn Held>>>);

impl Parts {
    fn get<T: Part + ?Sized>(&self, name: &str) -> Option<Arc<T>> {
        (&**self.0.lock().get(name)? as &dyn Any).downcast_ref::<Weak<T>>()?.upgrade()
    }

    fn remember<T: Part + ?Sized>(&self, name: &str, value: &Arc<T>) {
        let mut held = self.0.lock();
        if held.len() == held.capacity() {
            held.retain(|_, value| !value.is_gone());
            let kept = held.len();
            held.reserve(kept);
        }
        held.insert(name.into(), Box::new(Arc::downgrade(value)));
    }

    pub fn join<T: Record>(&self, row: Row<'_>, blob: impl Blobs) -> Result<Stored<T>> {
        self.join_places(row, usize::MAX, blob)
    }

    fn join_places<T: Record>(
        &self,
        row: Row<'_>,
        places: usize,
        blob: impl Blobs,
    ) -> Result<Stored<T>> {
        let source = Source(row.thread_id, T::WHAT);
        let (mut record, mut kept) = (source.parse::<T>(row.json)?, Vec::new());
        if let Some(names) = row.parts {
            let names = names.split(',').take(places);
            record.visit(&mut Joiner { parts: self, source, names, blob, kept: &mut kept })?;
        }
        Ok(Stored { record: record.into(), kept })
    }

    /// The record with empty values in place of its parts, but for its metadata if that is wanted.
    pub fn peek<T: Record>(
        &self,
        row: Row<'_>,
        wants_metadata: bool,
        blob: impl Blobs,
    ) -> Result<Option<Arc<T>>> {
        Ok(unless_damaged(self.join_places(row, wants_metadata.into(), blob))?.map(|it| it.record))
    }

    /// `before` is the thread that the change was made from.
    pub fn split(
        &self,
        before: Option<&Stored<Thread>>,
        thread: &Arc<Thread>,
        change: &Change,
    ) -> Result<Rows> {
        let before = before.map_or(&[][..], |before| &before.kept);
        let mut splitter = Splitter {
            parts: self,
            known: before.into(),
            used: Vec::new(),
            names: Vec::new(),
            new: Vec::new(),
        };
        let (columns, kept) = (splitter.columns(&**thread)?, splitter.used.clone());
        let runs = change.runs.iter().map(|run| splitter.columns(&**run)).collect::<Result<_>>()?;
        let is_spent = |old: &&Kept| !old.is_a_runs && kept.iter().all(|new| new.name != old.name);
        Ok(Rows {
            spent_parts: before.iter().filter(is_spent).map(|old| old.name.clone()).collect(),
            stored: Stored { record: thread.clone(), kept },
            thread: columns,
            runs,
            new_parts: splitter.new,
        })
    }
}

struct Joiner<'a, Names, Blob> {
    parts: &'a Parts,
    source: Source<'a>,
    names: Names,
    blob: Blob,
    kept: &'a mut Vec<Kept>,
}

impl<'a, Names, Blob> Visitor for Joiner<'a, Names, Blob>
where
    Names: Iterator<Item = &'a str>,
    Blob: Blobs,
{
    fn visit<T: Part + ?Sized>(&mut self, place: &mut Arc<T>) -> Result<()>
    where
        Arc<T>: DeserializeOwned,
    {
        let Some(name) = self.names.next().filter(|name| !name.is_empty()) else { return Ok(()) };
        *place = match self.parts.get(name) {
            Some(value) => value,
            None => {
                let json = (self.blob)(name)?.ok_or_else(|| self.source.damaged("lacks a part"))?;
                let value = self.source.parse(&json)?;
                self.parts.remember(name, &value);
                value
            }
        };
        self.kept.push(Kept::new(place, name));
        Ok(())
    }
}

struct Splitter<'a> {
    parts: &'a Parts,
    known: Vec<Kept>,
    used: Vec<Kept>,
    names: Vec<String>,
    new: Vec<(String, String)>,
}

impl Splitter<'_> {
    fn columns<T: Record>(&mut self, record: &T) -> Result<Columns> {
        if self.known.is_empty()
            && let json = row_json(record)?
            && json.len() <= SHORT
        {
            return Ok((json, None));
        }
        let mut emptied = record.clone();
        emptied.visit(self)?;
        let names = std::mem::take(&mut self.names);
        Ok((
            to_string(&emptied)?,
            names.iter().any(|name| !name.is_empty()).then(|| names.join(",")),
        ))
    }
}

/// With room for a usual row, which would otherwise be copied four times as it grew.
fn row_json(record: &impl Serialize) -> Result<String> {
    let mut json = Vec::with_capacity(1_500);
    serde_json::to_writer(&mut json, record)?;
    Ok(String::from_utf8(json)?)
}

impl Visitor for Splitter<'_> {
    fn visit<T: Part + ?Sized>(&mut self, place: &mut Arc<T>) -> Result<()> {
        let address = Arc::as_ptr(place).addr();
        let kept = match self.known.iter().find(|known| known.address == address) {
            Some(known) => known.clone(),
            None => {
                let json = to_string(&**place)?;
                if json.len() <= SMALL {
                    self.names.push(String::new());
                    return Ok(());
                }
                let kept = Kept::new(place, &format!("part/{}", Uuid::new_v4().simple()));
                self.parts.remember(&kept.name, place);
                self.new.push((kept.name.clone(), json));
                self.known.push(kept.clone());
                kept
            }
        };
        self.names.push(kept.name.clone());
        self.used.push(kept);
        *place = T::empty();
        Ok(())
    }
}

impl Row<'_> {
    /// Whether its record may be kept in memory by the thousand.
    pub fn is_light(&self) -> bool {
        self.parts.is_none() && self.json.len() <= 2 * SHORT
    }
}

/// A search, as the rows that a store narrows it to are tried against it.
pub trait Query: Sync {
    type Record: Record;
    type Found: Send;
    fn wants_metadata(&self) -> bool;
    fn found(&self, record: Arc<Self::Record>, is_light: bool) -> Option<Self::Found>;

    fn try_row(
        &self,
        parts: &Parts,
        row: Row<'_>,
        blob: impl Blobs,
    ) -> Result<Option<Self::Found>> {
        let record = parts.peek(row, self.wants_metadata(), blob)?;
        Ok(record.and_then(|record| self.found(record, row.is_light())))
    }
}

impl Query for ThreadQuery {
    type Record = Thread;
    type Found = Found<Thread>;

    fn wants_metadata(&self) -> bool {
        !self.metadata.is_empty()
    }

    fn found(&self, thread: Arc<Thread>, is_light: bool) -> Option<Self::Found> {
        self.matches(&thread)
            .then(|| if is_light { Found::Whole(thread) } else { Found::Named(thread.id.clone()) })
    }
}

impl Query for RunQuery {
    type Record = Run;
    type Found = FoundRun;

    fn wants_metadata(&self) -> bool {
        !self.metadata.is_empty()
    }

    fn found(&self, run: Arc<Run>, is_light: bool) -> Option<Self::Found> {
        let name = |run: &Run| (run.thread_id.clone(), run.id.clone());
        self.matches(&run)
            .then(|| if is_light { Found::Whole(run) } else { Found::Named(name(&run)) })
    }
}
