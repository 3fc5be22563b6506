//! What needs a second user is tested end to end, as root.

use std::{
    fs,
    io::{Read, Write},
    os::{
        fd::AsRawFd,
        unix::{fs::symlink, net::UnixStream},
    },
};

use super::*;

fn mode_of(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

fn open(path: &Path, access: Access) -> io::Result<OutFile> {
    OutFile::open(path, access.place(path)?)
}

#[test]
fn an_old_file_is_replaced_and_its_other_names_and_readers_see_nothing_new() {
    let folder = tempfile::tempdir().unwrap();
    let [path, other] = ["trace", "other"].map(|name| folder.path().join(name));
    fs::write(&other, "old").unwrap();
    fs::set_permissions(&other, Permissions::from_mode(0o666)).unwrap();
    fs::hard_link(&other, &path).unwrap();
    let mut file = open(&path, Access::default()).unwrap();
    file.write_all(b"ne").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"old");
    file.publish().unwrap();
    file.write_all(b"w").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
    assert_eq!(fs::read(&other).unwrap(), b"old");
    assert_eq!((mode_of(&path), mode_of(&other)), (0o600, 0o666));
}

#[test]
fn own_links_are_followed_and_kept() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    fs::create_dir(at("real")).unwrap();
    symlink(at("real"), at("folder")).unwrap();
    symlink("../folder/trace", at("real/latest")).unwrap();
    symlink("loop", at("loop")).unwrap();
    let access = Access { mode: Some(0o664) };
    open(&at("folder/latest"), access)
        .unwrap()
        .publish()
        .unwrap();
    assert_eq!(mode_of(&at("real/trace")), 0o664);
    assert!(at("real/latest").is_symlink());
    let errno = |name| open(&at(name), access).err().unwrap().raw_os_error();
    assert_eq!(errno("loop"), Some(libc::ELOOP));
    assert_eq!(errno("real/"), Some(libc::EISDIR));
    assert_eq!(errno("missing/"), Some(libc::ENOENT));
    assert_eq!(errno("real/trace/x"), Some(libc::ENOTDIR));
}

#[test]
fn a_failed_replacement_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("metrics.prom");
    let place = Access::default().place(&path).unwrap();
    place.replace(|file| file.write_all(b"one")).unwrap();
    let failed = place.replace(|file| file.write_all(b"two").and(Err(refusal("full"))));
    assert!(failed.is_err());
    assert_eq!(fs::read(&path).unwrap(), b"one");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn devices_and_descriptors_are_written_as_they_are() {
    let null = Path::new("/dev/null");
    assert!(Access::default().place(null).unwrap().is_stream());
    let (near, mut far) = UnixStream::pair().unwrap();
    let path = format!("/dev/fd/{}", near.as_raw_fd());
    let mut file = open(path.as_ref(), Access::default()).unwrap();
    file.write_all(b"x").unwrap();
    let mut byte = [0];
    far.read_exact(&mut byte).unwrap();
    assert_eq!(&byte, b"x");
}
