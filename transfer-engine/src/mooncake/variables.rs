//! Reading environment variables.

use std::{collections::BTreeMap, ffi::OsString, fmt::Display, ops::RangeInclusive, str::FromStr};

use transport_core::Result;

use crate::TransferError;

/// The variables that have not been read yet.
#[derive(Debug)]
pub(super) struct Variables(BTreeMap<String, OsString>);

impl Variables {
    pub(super) fn new<N: Into<OsString>, V: Into<OsString>>(
        all: impl IntoIterator<Item = (N, V)>,
    ) -> Self {
        let named = |(name, value): (N, V)| Some((name.into().into_string().ok()?, value.into()));
        Self(all.into_iter().filter_map(named).collect())
    }

    /// Mooncake's switches are on with any value at all, even `0`.
    pub(super) fn is_set(&mut self, name: &str) -> bool {
        self.0.remove(name).is_some()
    }

    /// The value of `name`, unless it is unset or blank.
    pub(super) fn get<T>(
        &mut self,
        name: &str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        let parsed = match value.to_str().map(str::trim) {
            Some("") => return Ok(None),
            Some(text) => parse(text),
            None => Err(expected("UTF-8")),
        };
        parsed
            .map(Some)
            .map_err(|why| TransferError::Invalid(format!("{name}={value:?}: {why}")))
    }

    /// Like [`get`](Self::get), for a value that must be neither trimmed nor shown.
    pub(super) fn secret(&mut self, name: &str) -> Result<Option<String>> {
        let value = self.0.remove(name).filter(|value| !value.is_empty());
        let not_text = |_| TransferError::Invalid(format!("{name} must be UTF-8"));
        value
            .map(|value| value.into_string().map_err(not_text))
            .transpose()
    }

    /// Sets `setting` from `name`, and returns whether that has a value.
    pub(super) fn read<T>(
        &mut self,
        name: &str,
        setting: &mut T,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<bool> {
        Ok(self
            .get(name, parse)?
            .map(|value| *setting = value)
            .is_some())
    }

    /// Without those that are blank or off.
    pub(super) fn unread(&self) -> impl Iterator<Item = &str> {
        let is_off = |text: &str| ["", "0", "false"].contains(&&*text.trim().to_ascii_lowercase());
        let unread = self.0.iter();
        (unread.filter(move |(_, value)| !value.to_str().is_some_and(is_off)))
            .map(|(name, _)| &**name)
    }
}

pub(super) fn text(text: &str) -> Result<String> {
    Ok(text.to_owned())
}

pub(super) fn within<T: FromStr + PartialOrd + Display>(
    range: RangeInclusive<T>,
) -> impl Fn(&str) -> Result<T> {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        let (least, most) = (range.start(), range.end());
        number.ok_or_else(|| expected(format_args!("a whole number from {least} to {most}")))
    }
}

pub(super) fn expected(what: impl Display) -> TransferError {
    TransferError::Invalid(format!("it must be {what}"))
}
