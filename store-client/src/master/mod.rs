//! The master as the client sees it: typed calls with a deadline, over a connection that is redialled.

mod calls;
mod connection;
mod connector;

pub(crate) use self::calls::SweepCursor;
pub(crate) use self::connection::CallHandle;
pub(crate) use self::connector::MasterClient;
