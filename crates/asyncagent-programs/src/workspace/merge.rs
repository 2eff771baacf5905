//! Bringing a task's changes into the files of a checkout, all or nothing.

use std::{fs, io, path::Path};

use super::{
    changes::{Changes, LISTED},
    git::{Git, GitError, Result, Snapshot, fields},
};

type Paths = Vec<(&'static str, String)>;

/// `theirs` is a commit whose parent is `base`. It gives the paths that changed.
pub async fn bring_in(checkout: &Path, now: Snapshot, base: &str, theirs: &str) -> Result<Paths> {
    let git = &now.git;
    let ours = git.commit(&now.tree, Some(base), "The checkout").await?;
    let merge = ["merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", &ours, theirs];
    let (output, is_clean) = git.ask(&merge).await?;
    let output: Vec<_> = fields(&output).filter(|field| !field.is_empty()).collect();
    let (merged, conflicts) =
        output.split_first().ok_or_else(|| GitError::Git("merge-tree".into()))?;
    let mut places = Vec::new();
    if !is_clean {
        for path in conflicts.iter().take(LISTED) {
            places.push(place_of_conflict(git, merged, path).await);
        }
        return Err(GitError::Conflict(places.join("\n")));
    }

    let paths = Changes::between(git, &now.tree, merged).paths().await?;
    for (_, path) in paths.iter().filter(|(kind, _)| *kind == "added") {
        if places.len() < LISTED && would_destroy(git, checkout, path, &paths).await? {
            places.push(format!("{path} (a file that git ignores is there)"));
        }
    }
    if !places.is_empty() {
        return Err(GitError::Conflict(places.join("\n")));
    }
    let before = |(_, path): &(_, String)| {
        Some((checkout.join(path), checkout.join(path).symlink_metadata().ok()?))
    };
    let before: Vec<_> = paths.iter().filter_map(before).filter(|(_, old)| old.is_file()).collect();
    git.bytes(&["read-tree", "-m", "-u", &now.tree, merged]).await?;
    before.iter().try_for_each(|(path, old)| keep_permissions(path, old))?;
    Ok(paths)
}

/// Whether adding this path would have git remove a file that it doesn't track.
async fn would_destroy(git: &Git, checkout: &Path, path: &str, paths: &Paths) -> Result<bool> {
    let is_deleted = |part: &Path| {
        paths.iter().any(|(kind, gone)| *kind == "deleted" && Path::new(gone) == part)
    };
    let there = |part: &Path| checkout.join(part).symlink_metadata().ok();
    let mut parts: Vec<_> = Path::new(path).ancestors().collect();
    parts.reverse();
    if let Some(file) = parts.iter().find(|part| there(part).is_some_and(|it| !it.is_dir())) {
        return Ok(!is_deleted(file));
    }
    let untracked = ["ls-files", "--others", "--", &format!(":(literal){path}")];
    Ok(there(Path::new(path)).is_some() && !git.bytes(&untracked).await?.is_empty())
}

/// Git makes each file anew, which would open a private one to others.
#[cfg(unix)]
fn keep_permissions(path: &Path, old: &fs::Metadata) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let Some(new) = path.symlink_metadata().ok().filter(fs::Metadata::is_file) else {
        return Ok(());
    };
    let kept = old.permissions().mode() & 0o666;
    let runnable = if new.permissions().mode() & 0o100 == 0 { 0 } else { (kept & 0o444) >> 2 };
    fs::set_permissions(path, fs::Permissions::from_mode(kept | runnable))
}

#[cfg(not(unix))]
fn keep_permissions(_: &Path, _: &fs::Metadata) -> io::Result<()> {
    Ok(())
}

/// The path, with the line where its first conflict begins.
async fn place_of_conflict(git: &Git, merged: &str, path: &str) -> String {
    let text =
        git.text(&["cat-file", "blob", &format!("{merged}:{path}")]).await.unwrap_or_default();
    match text.lines().position(|line| line.starts_with("<<<<<<< ")) {
        Some(line) => format!("{path}, near line {}", line + 1),
        None => path.into(),
    }
}
