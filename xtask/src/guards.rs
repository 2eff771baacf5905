//! Shows that the simulation would notice a lost guard, by taking each out of a copy of the code.

use anyhow::{Result, bail, ensure};
use xshell::{Shell, cmd};

struct Guard {
    name: &'static str,
    /// Under `crates/`.
    file: &'static str,
    code: &'static str,
    without: &'static str,
}

const PHASE: &str = "asyncagent-middleware/src/machine/phase.rs";
const MACHINE: &str = "asyncagent-middleware/src/machine/mod.rs";
const PLAN: &str = "asyncagent-middleware/src/machine/plan.rs";
const LOOKS: &str = "asyncagent-middleware/src/machine/looks.rs";

const GUARDS: &[Guard] = &[
    Guard {
        name: "a request with no reply is looked up",
        file: PHASE,
        code: "(Sending, Lost) => InDoubt",
        without: "(Sending, Lost) => Queued",
    },
    Guard {
        name: "what can't be looked up isn't sent again",
        file: PHASE,
        code: "(InDoubt, NoLookup) => Untraceable",
        without: "(InDoubt, NoLookup) => Queued",
    },
    Guard {
        name: "a replayed call is looked up",
        file: MACHINE,
        code: "if in_doubt { Phase::InDoubt }",
        without: "if in_doubt { Phase::Queued }",
    },
    Guard {
        name: "a saved follow-up is looked up",
        file: MACHINE,
        code: "(None, false) => Phase::InDoubt",
        without: "(None, false) => Phase::Queued",
    },
    Guard {
        name: "a follow-up that must wait is saved",
        file: MACHINE,
        code: "run.unsent = Some(unsent)",
        without: "run.unsent = Some(unsent).filter(|_| false)",
    },
    Guard {
        name: "a stop is confirmed only once seen",
        file: MACHINE,
        code: "self.stop == Stop::Unwanted && self.doomed().next().is_none()",
        without: "true",
    },
    Guard {
        name: "an outcome is read before its run is followed up",
        file: PLAN,
        code: "if self.needs_look() {",
        without: "if false {",
    },
    Guard {
        name: "a timeout is kept where the server has none",
        file: PLAN,
        code: "|features| !features.deadlines",
        without: "|_| false",
    },
    Guard {
        name: "a deleted task is told of",
        file: LOOKS,
        code: "if is_surely_lost =>",
        without: "if is_surely_lost && false =>",
    },
    Guard {
        name: "somebody else's run is followed",
        file: MACHINE,
        code: "self.adopt_next_run(now);",
        without: "",
    },
    Guard {
        name: "an answer names its question",
        file: "asyncagent-middleware/src/api/steer.rs",
        code: "(Some(open), _) if open.id == question_id =>",
        without: "(Some(open), _) if !question_id.is_empty() =>",
    },
    Guard {
        name: "an outcome that was told is marked",
        file: "asyncagent-middleware/src/driver/view.rs",
        code: "_ => run.reported = true,",
        without: "_ => {}",
    },
    Guard {
        name: "a note that was told is counted",
        file: "asyncagent-middleware/src/driver/view.rs",
        code: "run.reported_notes += 1",
        without: "run.reported_notes += 0",
    },
    Guard {
        name: "a graph that starts again repeats no note",
        file: "asyncagent-asgi-local/src/notes.rs",
        code: "*counts.entry(text).or_default() += 1",
        without: "*counts.entry(text).or_default() += 0",
    },
    Guard {
        name: "a steer that a crash caught is given again",
        file: "asyncagent-asgi-local/src/steering.rs",
        code: "{ 0 } else { unused }",
        without: "{ unused * 0 } else { 0 }",
    },
];

pub fn run(sh: &Shell) -> Result<()> {
    let copy = sh.current_dir().join("target/guards");
    for file in cmd!(sh, "git ls-files --cached --others --exclude-standard").read()?.lines() {
        // A file that is left as it was isn't compiled again.
        if let Ok(bytes) = sh.read_binary_file(file)
            && sh.read_binary_file(copy.join(file)).ok().as_ref() != Some(&bytes)
        {
            sh.write_file(copy.join(file), bytes)?;
        }
    }
    sh.change_dir(copy);
    let test = ["test", "--locked", "-p", "asyncagent-middleware", "--lib", "--test", "simulation"];
    // No client of the simulation forgets an outcome, so one guard has a test of its own.
    let names = ["one_run", "an_outcome_is_read"];
    let mut unnoticed = Vec::new();
    for guard in GUARDS {
        let file = format!("crates/{}", guard.file);
        let code = sh.read_file(&file)?;
        ensure!(code.matches(guard.code).count() == 1, "{file} must have `{}` once", guard.code);
        sh.write_file(&file, code.replace(guard.code, guard.without))?;
        let output = cmd!(sh, "cargo {test...} -- {names...}").ignore_status().output()?;
        sh.write_file(&file, code)?;
        let printed = String::from_utf8_lossy(&output.stdout);
        ensure!(printed.contains("test result"), "{}", String::from_utf8_lossy(&output.stderr));
        match printed.lines().find(|line| line.starts_with("seed ") || line.ends_with("... FAILED"))
        {
            Some(fault) => println!("Without \"{}\": {fault}", guard.name),
            None => unnoticed.push(guard.name),
        }
    }
    if !unnoticed.is_empty() {
        bail!("no seed failed without these guards: {}", unnoticed.join("; "));
    }
    Ok(())
}
