//! The files of a task's result, and of its workspace.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use asyncagent_core::{ClientError, Review, RunRecord};

use super::{TaskError, TaskManager};
use crate::driver::{CALL_LIMIT, TaskView, within};

fn problem(name: &str, problem: impl Into<String>) -> TaskError {
    TaskError::File { name: name.into(), problem: problem.into() }
}

/// Models and people often leave the root off a name, or add one.
fn unrooted(name: &str) -> &str {
    name.trim().trim_start_matches("./").trim_start_matches('/')
}

impl TaskManager<'_> {
    /// The bytes of one of the files that the task's [view](TaskView::seen) lists.
    pub async fn file(&self, task_id: &str, name: &str) -> Result<Arc<[u8]>, TaskError> {
        let view = self.check(task_id).await?;
        self.file_of(&view, view.record.latest(), name).await
    }

    pub(crate) async fn file_of(
        &self,
        view: &TaskView,
        run: &RunRecord,
        name: &str,
    ) -> Result<Arc<[u8]>, TaskError> {
        let files = view.seen_of(run).map_or(&[][..], |seen| &seen.files);
        let exact = files.iter().find(|file| file.name == name);
        let file =
            exact.or_else(|| files.iter().find(|file| unrooted(&file.name) == unrooted(name)));
        match (file.zip(run.run_id.as_ref()), &view.stale) {
            (Some((file, run_id)), _) => {
                let (task, run) = (self.task(&view.record), view.record.reference(run_id));
                Ok(within(CALL_LIMIT, task.link.client.read_file(&run, &file.name)).await?)
            }
            (None, Some(why)) => Err(ClientError::Unreachable(why.clone()).into()),
            (None, None) if run.status.is_working() => {
                Err(problem(name, "can't be read until the run has ended"))
            }
            (None, None) => {
                let some: Vec<_> = files.iter().take(20).map(|file| file.name.as_str()).collect();
                Err(problem(name, format!("is not in the result, whose files are {some:?}")))
            }
        }
    }

    /// Shows, applies or discards what a task has changed in its workspace. It gives the diff, or
    /// words for a person.
    pub async fn review(&self, task_id: &str, review: Review) -> Result<Vec<u8>, TaskError> {
        let record = self.known(task_id)?;
        let task = record.reference(record.run_id().unwrap_or(&"".into()));
        Ok(within(CALL_LIMIT, self.task(&record).link.client.review(&task, review)).await?)
    }

    /// Saves the files of a task's result under `folder`, and gives each one's path, or why it wasn't
    /// saved. No name or link leads outside the folder, and no file that is there is replaced.
    pub async fn save_files(
        &self,
        task_id: &str,
        folder: impl AsRef<Path>,
    ) -> Result<Vec<Result<PathBuf, TaskError>>, TaskError> {
        let view = self.check(task_id).await?;
        if let Some(why) = view.stale.as_ref().filter(|_| !view.has_outcome()) {
            return Err(ClientError::Unreachable(why.clone()).into());
        }
        let mut saved = Vec::new();
        for file in view.seen.iter().flat_map(|seen| &seen.files) {
            let bytes = self.file_of(&view, view.record.latest(), &file.name).await?;
            let (folder, name) = (folder.as_ref().to_owned(), file.name.clone());
            let outcome = tokio::task::spawn_blocking(move || save(&folder, &name, &bytes)).await;
            let outcome = outcome.unwrap_or_else(|stopped| Err(io::Error::other(stopped)));
            saved.push(
                outcome.map_err(|error| problem(&file.name, format!("was not saved: {error}"))),
            );
        }
        Ok(saved)
    }
}

fn save(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<PathBuf> {
    let parts: Vec<_> = name.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect();
    let is_plain =
        |part: &&str| matches!(Path::new(part).components().next(), Some(Component::Normal(_)));
    let (file, folders) = parts
        .split_last()
        .filter(|_| parts.iter().all(is_plain))
        .ok_or_else(|| io::Error::other("its name doesn't lead to a file inside the folder"))?;
    let mut path = folder.to_owned();
    fs::create_dir_all(&path)?;
    for part in folders {
        path.push(part);
        match fs::symlink_metadata(&path) {
            Ok(found) if found.is_dir() => {}
            Ok(_) => {
                return Err(io::Error::other(format!("{} is a link or a file", path.display())));
            }
            Err(_) => fs::create_dir(&path)?,
        }
    }
    path.push(file);
    // This follows no link.
    match File::create_new(&path) {
        Ok(mut file) => file.write_all(bytes).inspect_err(|_| _ = fs::remove_file(&path))?,
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        Err(_) if !path.is_symlink() && fs::read(&path).is_ok_and(|there| there == bytes) => {}
        Err(_) => {
            return Err(io::Error::other(format!(
                "{} exists, and differs: move it, or choose another folder",
                path.display()
            )));
        }
    }
    Ok(path)
}
