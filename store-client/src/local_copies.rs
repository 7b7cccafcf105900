//! Copying between the buffers of many objects and values in this process, all in one list. So a
//! device's default stream is waited for once, and not for each key.

use std::mem;
use std::ops::Range;

use transport_core::{Error, Result};

use crate::Buffers;
use crate::hot_cache::Value;

/// The buffers of one object, and what they are to get.
pub(crate) struct Fill<'a> {
    pub(crate) buffers: &'a mut Buffers,
    pub(crate) value: Value,
    /// Where in the value each buffer starts, if not after the one before.
    pub(crate) offsets: Option<&'a [usize]>,
}

pub(crate) async fn scatter(fills: Vec<Fill<'_>>) -> Result<()> {
    let mut sources = Vec::new();
    for fill in &fills {
        let ranges = ranges(fill.buffers, fill.value.len(), fill.offsets);
        sources.extend(ranges.map(|range| (fill.value.clone(), range)));
    }
    let objects = fills.into_iter().map(|fill| fill.buffers).collect();
    let scatter = move |all: &mut Buffers| {
        all.scatter(sources.iter().map(|(value, range)| &value[range.clone()]))
    };
    together(objects, scatter).await
}

/// A copy of so many bytes from the front of each object.
pub(crate) async fn gather(objects: Vec<(&mut Buffers, usize)>) -> Result<Vec<Vec<u8>>> {
    let layout = |(buffers, len): &(&mut Buffers, usize)| {
        let piece_lens = ranges(buffers, *len, None).map(|range| range.len());
        (vec![0; *len], piece_lens.collect::<Vec<_>>())
    };
    let (mut values, layouts): (Vec<_>, Vec<_>) = objects.iter().map(layout).unzip();
    let gather = move |all: &mut Buffers| {
        all.gather(values.iter_mut().zip(layouts).flat_map(|(value, lens)| {
            let mut rest = &mut value[..];
            (lens.into_iter()).map_while(move |len| rest.split_off_mut(..len))
        }))?;
        Ok(values)
    };
    together(objects.into_iter().map(|it| it.0).collect(), gather).await
}

/// The part of a value of `len` bytes that belongs in each of `buffers`.
fn ranges(
    buffers: &Buffers,
    len: usize,
    offsets: Option<&[usize]>,
) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    buffers.iter().enumerate().map(move |(nth, buffer)| {
        let start = offsets.map_or(end, |offsets| offsets[nth]);
        end = len.min(start + buffer.len());
        start..end
    })
}

/// Runs `copy` on all the buffers: here, or on a thread that may block if it waits for a device.
async fn together<T: Send + 'static>(
    mut objects: Vec<&mut Buffers>,
    copy: impl FnOnce(&mut Buffers) -> Result<T> + Send + 'static,
) -> Result<T> {
    let counts: Vec<_> = objects.iter().map(|buffers| buffers.len()).collect();
    let mut all: Buffers = objects.iter_mut().flat_map(|it| mem::take(*it)).collect();
    let is_on_device = all.is_on_device();
    let copy = move || (copy(&mut all), all);
    let (result, all) = match is_on_device {
        true => (tokio::task::spawn_blocking(copy).await).or(Err(Error::Closed))?,
        false => copy(),
    };
    let mut all = all.into_iter();
    for (buffers, count) in objects.into_iter().zip(counts) {
        *buffers = all.by_ref().take(count).collect();
    }
    result
}
