//! Finds the job's own code in a thread's stack, and puts a stack into a line.

use crate::trace::{
    python::{own_frame, since_fork},
    threads::{PythonFrame, Thread},
};

const MAX_FRAMES: usize = 3;

/// Its Python frames, without those that a forked worker has inherited from its parent.
pub fn python(thread: &Thread) -> &[PythonFrame] {
    since_fork(&thread.python)
}

/// Whether a native function with this in its name was called since Python code last ran.
pub fn is_in(thread: &Thread, part: &str) -> bool {
    let names = thread.stack.iter().filter_map(|it| it.function.as_deref());
    let mut names = names.take_while(|name| !name.starts_with("_PyEval_EvalFrame"));
    names.any(|name| name.split('(').next().is_some_and(|it| it.contains(part)))
}

/// `` `load_batch` (train.py:22) ``.
pub fn function(frame: &PythonFrame) -> String {
    format!("`{}` ({})", frame.function, location(frame))
}

/// The innermost function of the job's own code, and where that is written.
pub fn own_function(thread: &Thread) -> Option<String> {
    if let Some(frame) = own_frame(&thread.python).map(|at| &thread.python[at]) {
        return Some(function(frame));
    }
    // The program of a Python thread is only the interpreter.
    let native = thread.stack.iter().filter(|_| thread.python.is_empty());
    let mut own = native.filter(|frame| !frame.file.contains(".so"));
    let name = own.find_map(|frame| short_name(frame.function.as_deref()?))?;
    Some(format!("`{name}`"))
}

/// The function of `torch.distributed` that the thread is in, as its caller named it.
pub fn distributed_call(thread: &Thread) -> Option<&str> {
    let frames = thread.python.iter();
    let inside = frames.take_while(|frame| frame.file.ends_with("distributed_c10d.py"));
    Some(&inside.last()?.function)
}

/// `train.py:22`.
fn location(frame: &PythonFrame) -> String {
    let file = frame.file.rsplit('/').next().unwrap_or_default();
    frame
        .line
        .map_or(file.into(), |line| format!("{file}:{line}"))
}

/// A C++ function without its namespace and parameters.
fn short_name(name: &str) -> Option<&str> {
    name.split('(')
        .find(|part| !part.is_empty())?
        .rsplit("::")
        .next()
}

/// The nearest frames of a thread: Python's if it has any, with the nearest of the job's own.
pub fn stack(thread: &Thread) -> Option<String> {
    let line = |frame: &PythonFrame| format!("{} ({})", frame.function, location(frame));
    let mut frames: Vec<_> = thread.python.iter().take(MAX_FRAMES).map(line).collect();
    if let Some(own) = own_frame(&thread.python).filter(|own| *own >= MAX_FRAMES) {
        frames.extend((own > MAX_FRAMES).then(|| "...".into()));
        frames.push(line(&thread.python[own]));
    }
    if frames.is_empty() {
        let names = thread.stack.iter().filter_map(|it| it.function.as_deref());
        frames.extend(
            names
                .filter_map(short_name)
                .take(2 * MAX_FRAMES)
                .map(String::from),
        );
    }
    (!frames.is_empty()).then(|| frames.join(" < "))
}
