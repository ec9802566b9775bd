//! One input of a model target: named files in a row, each after a marker line. `seed.py` writes the same form.

const MARKER: &[u8] = b"\n=====";

/// The name of the member that holds a call's arguments, as JSON.
pub const CALL: &str = "call";

#[derive(Default)]
pub struct Case {
    pub members: Vec<(String, Vec<u8>)>,
}

impl Case {
    pub fn parse(bytes: &[u8]) -> Self {
        let mut starts: Vec<usize> = (0..bytes.len()).filter(|&at| is_marker(bytes, at)).collect();
        starts.push(bytes.len());
        let members = starts.windows(2).filter_map(|pair| {
            let member = &bytes[pair[0] + MARKER.len()..pair[1]];
            let (name, content) = member.split_at(member.iter().position(|&byte| byte == b'\n')?);
            Some((String::from_utf8_lossy(name).into_owned(), content[1..].to_vec()))
        });
        Self { members: members.collect() }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let parts = self.members.iter().flat_map(|(name, content)| [MARKER, name.as_bytes(), b"\n", content]);
        parts.collect::<Vec<_>>().concat()
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.members.iter().find(|(own, _)| own == name).map(|(_, content)| &content[..])
    }

    /// The same call, on a sound ZIP archive of the other members. So no checksum stops a mutation.
    pub fn zipped(self) -> Self {
        let (mut members, files): (Vec<_>, Vec<_>) = self.members.into_iter().partition(|(name, _)| name == CALL);
        let (mut archive, mut directory) = (Vec::new(), Vec::new());
        for (name, content) in &files {
            let (name, size) = (format!("archive/{name}"), (content.len() as u32).to_le_bytes());
            // The version, then zeros for the flags, the method, the time and the checksum, as PyTorch may write it.
            let header = [&[20][..], &[0; 13], &size, &size, &(name.len() as u16).to_le_bytes(), &[0; 2]].concat();
            let offset = (archive.len() as u32).to_le_bytes();
            directory.extend([b"PK\x01\x02\x14\0", &header[..], &[0; 10], &offset, name.as_bytes()].concat());
            archive.extend([b"PK\x03\x04", &header[..], name.as_bytes(), content].concat());
        }
        let count = (files.len() as u16).to_le_bytes();
        let [size, offset] = [&directory, &archive].map(|part| (part.len() as u32).to_le_bytes());
        archive.extend([&directory[..], b"PK\x05\x06\0\0\0\0", &count, &count, &size, &offset, &[0; 2]].concat());
        members.push(("model".into(), archive));
        Self { members }
    }
}

fn is_marker(bytes: &[u8], at: usize) -> bool {
    bytes[at] == MARKER[0] && bytes[at..].starts_with(MARKER)
}
