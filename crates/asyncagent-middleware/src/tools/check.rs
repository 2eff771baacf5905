use asyncagent_core::{RunRecord, TaskRecord, Uuid};

use super::{
    Scope,
    args::Args,
    reply::{Failure, Reply},
    report::{DATA_FILE, PAGE, Report, TaskMetadata},
    room::Room,
};
use crate::{
    driver::{OpenFile, TaskView},
    outcome::Pages,
};

pub async fn run(scope: &Scope<'_>, args: &Args<'_>) -> Result<Reply, Failure> {
    let record = scope.named_task(args)?;
    let offset = args.number("offset")?.unwrap_or(0.0).min(u32::MAX.into()) as usize;
    let chosen = args.optional_text(&["run_id"])?.map(|wanted| {
        let is_it =
            |run: &&RunRecord| run.run_id.as_ref().is_some_and(|id| id.as_str() == wanted.trim());
        let missing =
            || Failure::new("The task has no such run. Leave `run_id` out for its latest.");
        record.runs().iter().rfind(is_it).map(|run| run.key).ok_or_else(missing)
    });
    let chosen = chosen.transpose()?;
    if let Some(name) = args.optional_text(&["file"])? {
        return Box::pin(read_file(scope, &record, chosen, name, offset)).await;
    }
    let (task, mut view) = scope.tasks.inspect(&record, chosen).await;

    let run = chosen.and_then(|key| view.record.run(key)).unwrap_or(view.record.latest()).clone();
    let show = |view: &mut TaskView, page, notes: &mut usize| {
        let mut report = Report::full(scope.names, view, &run, offset, page);
        // A later page alone doesn't show the outcome.
        if offset == 0 {
            report.add_notes(&view.tell_notes(notes));
            view.mark_told(run.key);
        }
        vec![(report, TaskMetadata::new(&view.record, &run))]
    };
    let shown = Room::of(scope).fit(&mut view, PAGE, show).and_then(|mut shown| shown.pop());
    let (report, _) =
        shown.ok_or_else(|| Failure::new("The host's limit on replies is too small."))?;
    task.hand_over(&view.record, report.cut);
    Ok(Reply::one(report, &view.record, &run))
}

async fn read_file(
    scope: &Scope<'_>,
    record: &TaskRecord,
    chosen: Option<Uuid>,
    name: &str,
    offset: usize,
) -> Result<Reply, Failure> {
    let task = scope.tasks.task(record);
    let is_it =
        |open: &OpenFile| open.name == name && open.run == chosen.unwrap_or(record.latest().key);
    let file = match task.open_file().filter(is_it) {
        Some(open) => open,
        None => open(scope, record, chosen, name).await?,
    };
    let record = task.view(Some(record)).record;
    let run = record.run(file.run).unwrap_or(record.latest());
    let mut report = Report::default();
    report.add(scope.names.id.clone(), record.task_id.as_str());
    report.add("file", name);
    let (limit, mut page) = (scope.tasks.conversation().reply_limit, PAGE);
    let size =
        |page| serde_json::to_vec(&file.pages.read(offset, page).0).map_or(0, |json| json.len());
    while limit.is_some_and(|limit| page > 200 && size(page) > limit) {
        page = page * 3 / 4;
    }
    report.add_page("content", &file.pages, offset, page);
    task.keep_open(report.cut.then(|| file.clone()));
    Ok(Reply::one(report, &record, run))
}

async fn open(
    scope: &Scope<'_>,
    record: &TaskRecord,
    chosen: Option<Uuid>,
    name: &str,
) -> Result<OpenFile, Failure> {
    let (_, view) = scope.tasks.inspect(record, chosen).await;
    let run = chosen.and_then(|key| view.record.run(key)).unwrap_or(view.record.latest());
    let content = match view
        .seen_of(run)
        .and_then(|seen| seen.data.as_ref())
        .filter(|_| name == DATA_FILE)
    {
        Some(data) => data.to_string().into(),
        None => {
            let bytes = scope.tasks.file_of(&view, run, name).await;
            let bytes =
                bytes.map_err(|error| Failure::new(format!("Nothing was read: {error}.")))?;
            let binary = |_| {
                Failure::new(format!(
                    "This file of {} bytes isn't UTF-8 text, so it can't be shown. The user can save it.",
                    bytes.len()
                ))
            };
            str::from_utf8(&bytes).map_err(binary)?.into()
        }
    };
    Ok(OpenFile { run: run.key, name: name.into(), pages: Pages::new(&content).into() })
}
