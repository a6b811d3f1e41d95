//! A file's bytes by offset, whether or not it is compressed.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::SeekFrom;

use super::WINDOW;

/// The memory that unpacking may take; twice what `xz -9` needs.
const MAX_XZ_KIB: u32 = 128 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
enum Packing {
    #[default]
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

fn packing(name: &[u8]) -> Option<(&[u8], Packing)> {
    let (bare, extension) = name.split_at(memchr::memrchr(b'.', name)?);
    let known = [(".gz", Packing::Gzip), (".zst", Packing::Zstd), (".xz", Packing::Xz), (".bz2", Packing::Bzip2)];
    known
        .into_iter()
        .find(|(known, _)| extension.eq_ignore_ascii_case(known.as_bytes()))
        .map(|(_, packing)| (bare, packing))
}

/// The name without the extension of an archive that can be read, if it has one.
pub fn strip_packing(name: &[u8]) -> Option<&[u8]> {
    packing(name).map(|(bare, _)| bare)
}

/// Whether the name is that of an archive that cannot be read here, and would pass for garbage.
pub fn is_foreign_archive(name: &[u8]) -> bool {
    [".lz4", ".lzo", ".zip", ".br", ".Z"].iter().any(|extension| name.ends_with(extension.as_bytes()))
}

pub struct Content {
    pub file: File,
    packed: Option<Box<Unpacker>>,
}

/// Reads forward, and keeps enough to step back one window.
#[derive(Default)]
struct Unpacker {
    packing: Packing,
    decoder: Option<Box<dyn Read + Send>>,
    position: u64,
    behind: Vec<u8>,
    /// Why the last read ended early. An archive that is still being written does that.
    fault: Option<io::Error>,
}

impl Content {
    pub fn open(path: &Path) -> io::Result<Content> {
        crate::observe::still_moving();
        // Without the flag, a FIFO that took the file's place would block for ever.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let packed =
            packing(path.as_os_str().as_bytes()).map(|(_, packing)| Unpacker { packing, ..Unpacker::default() });
        Ok(Content { file, packed: packed.map(Box::new) })
    }

    /// With a place of its own, even if the file is deleted.
    pub fn duplicate(&self) -> io::Result<Content> {
        let packed = self.packed.as_ref().map(|packed| Unpacker { packing: packed.packing, ..Unpacker::default() });
        Ok(Content {
            file: File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?,
            packed: packed.map(Box::new),
        })
    }

    pub fn is_packed(&self) -> bool {
        self.packed.is_some()
    }

    pub fn fault(&self) -> Option<&io::Error> {
        self.packed.as_ref()?.fault.as_ref()
    }

    /// Up to `size` bytes from `offset`; fewer only at the end.
    pub fn read(&mut self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        if let Some(packed) = &mut self.packed {
            return packed.read(&self.file, offset, size);
        }
        crate::disk::read_at(&self.file, offset, size)
    }

    /// The size of the contents. For an archive it is a hint: gzip notes only the low 32 bits of
    /// its last member's.
    pub fn size_hint(&self) -> io::Result<Option<u64>> {
        let (size, mut trailer) = (self.file.metadata()?.len(), [0; 4]);
        match &self.packed {
            None => Ok(Some(size)),
            Some(packed) if packed.packing == Packing::Gzip && size >= 18 => {
                self.file.read_exact_at(&mut trailer, size - 4).map(|()| Some(u32::from_le_bytes(trailer).into()))
            }
            Some(_) => Ok(None),
        }
    }

    /// The size of the contents, which for an archive takes reading it through.
    pub fn size(&mut self) -> io::Result<u64> {
        match &mut self.packed {
            None => Ok(self.file.metadata()?.len()),
            Some(packed) => packed.read(&self.file, u64::MAX, 0).map(|_| packed.position),
        }
    }

    /// Whether some process has the file open for writing, which makes the kernel refuse a read
    /// lease. `None` where leases are not allowed: only the owner, or CAP_LEASE, gets one.
    pub fn has_writer(&self) -> Option<bool> {
        const F_SETSIG: i32 = 10;
        let descriptor = self.file.as_raw_fd();
        // SAFETY: these calls take an open descriptor and integers. The signal that a broken lease
        // sends is set to one that is ignored by default.
        unsafe {
            libc::fcntl(descriptor, F_SETSIG, libc::SIGURG);
            if libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_RDLCK) != 0 {
                return (io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock).then_some(true);
            }
            libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_UNLCK);
        }
        Some(false)
    }

    pub fn is_sparse(&self, found: &Metadata) -> bool {
        !self.is_packed() && found.blocks() * 512 < found.len()
    }

    /// The first offset from this one on that is not in a hole; `None` if only a hole follows.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        match self.is_packed() {
            true => Some(offset),
            false => rustix::fs::seek(&self.file, SeekFrom::Data(offset))
                .map_or_else(|error| (error != rustix::io::Errno::NXIO).then_some(offset), Some),
        }
    }
}

impl Unpacker {
    fn read(&mut self, file: &File, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        if self.decoder.is_none() || self.fault.take().is_some() || offset < self.position - self.behind.len() as u64 {
            let mut file = file.try_clone()?;
            file.rewind()?;
            self.decoder = Some(match self.packing {
                Packing::Gzip => Box::new(flate2::read::MultiGzDecoder::new(file)),
                Packing::Zstd => Box::new(zstd::Decoder::new(file)?),
                Packing::Xz => {
                    Box::new(lzma_rust2::XzReader::new_mem_limit(io::BufReader::new(file), true, MAX_XZ_KIB))
                }
                Packing::Bzip2 => Box::new(bzip2::read::MultiBzDecoder::new(file)),
            });
            (self.position, self.behind) = (0, Vec::new());
        }
        while self.position < offset {
            if self.advance((offset - self.position).min(256 << 10), &mut Vec::new()) == 0 {
                return Ok(Vec::new());
            }
        }
        let mut bytes = Vec::with_capacity(size);
        bytes.extend_from_slice(&self.behind[self.behind.len() - (self.position - offset) as usize..]);
        self.advance(size.saturating_sub(bytes.len()) as u64, &mut bytes);
        bytes.truncate(size);
        Ok(bytes)
    }

    /// Appends up to `size` more bytes, and returns how many.
    fn advance(&mut self, size: u64, out: &mut Vec<u8>) -> usize {
        crate::observe::still_moving();
        let start = out.len();
        if let Some(decoder) = self.decoder.as_mut().filter(|_| self.fault.is_none()) {
            out.reserve(size as usize);
            self.fault = decoder.take(size).read_to_end(out).err();
        }
        self.position += (out.len() - start) as u64;
        self.behind.extend_from_slice(&out[start.max(out.len().saturating_sub(WINDOW))..]);
        self.behind.drain(..self.behind.len().saturating_sub(WINDOW));
        out.len() - start
    }
}
