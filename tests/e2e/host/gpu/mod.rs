//! Real NCCL and real PyTorch on the stand-in GPU, which docs/stand-in-gpu.md describes.

mod documented;
mod extensions;
pub mod nccl;
pub mod pytorch;
pub mod run;

use support::{Need, Test, lab};

/// The stand-in, and the NCCL that it runs by default.
pub const GPU: Need = Need::Lab("gpu");

/// The C compiler's flag for `cuda.h`.
pub fn cuda_headers() -> String {
    let folder = lab("cuda-headers/nvidia/cu13/include");
    format!("-isystem{}", folder.display())
}

pub fn tests() -> Vec<Test> {
    let groups = [
        pytorch::tests(),
        nccl::tests(),
        documented::tests(),
        extensions::tests(),
    ];
    groups.into_iter().flatten().collect()
}
