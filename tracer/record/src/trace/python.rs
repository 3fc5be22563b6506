//! Tells the job's own code from its libraries in a Python stack, whose nearest frame is first.

use super::threads::PythonFrame;

/// Without the frames that a forked worker has inherited from its parent.
pub fn since_fork(stack: &[PythonFrame]) -> &[PythonFrame] {
    let is_start = |it: &PythonFrame| {
        it.function == "_bootstrap" && it.file.ends_with("/multiprocessing/process.py")
    };
    &stack[..stack.iter().position(is_start).unwrap_or(stack.len())]
}

/// Whether a file is of Python's own library.
pub fn is_standard(file: &str) -> bool {
    file.starts_with("<frozen")
        || (file.contains("/lib/python") || file.contains("/lib64/python"))
            && !file.contains("-packages/")
}

/// The place of the innermost frame that is the job's own. A job may itself be installed as a
/// package, and PyTorch may lie anywhere.
pub fn own_frame(stack: &[PythonFrame]) -> Option<usize> {
    fn folder(frame: &PythonFrame) -> Option<&str> {
        Some(frame.file.rsplit_once('/')?.0)
    }
    let script = folder(stack.last()?);
    let distance = |frame: &PythonFrame| {
        let file = frame.file.as_str();
        let is_installed = file.contains("-packages/");
        let is_pytorch = file.contains("/torch/") && (is_installed || folder(frame) != script);
        (!is_pytorch && !is_standard(file)).then_some(is_installed)
    };
    let frames = since_fork(stack).iter().enumerate();
    let own = frames.filter_map(|(at, frame)| Some((distance(frame)?, at)));
    Some(own.min()?.1)
}

pub fn data_loader_frame(stack: &[PythonFrame]) -> Option<usize> {
    (stack.iter()).position(|frame| frame.file.contains("/torch/utils/data/"))
}
