//! Why a rank cannot go on. The reason decides whether the job restarts, and who reports it.

use ddpl_shared::error::Error;

#[derive(Debug)]
pub enum TrainError {
    Cause(Error),
    /// A restart would only repeat it.
    Final(Error),
    /// A sample cannot be read. The steps before it are sound.
    Data(Error),
    /// `what` is not finite.
    Diverged {
        step: u64,
        what: String,
    },
    /// Most likely the echo of another rank's failure.
    LostPeer(std::io::Error),
}

impl TrainError {
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Cause(error) | Self::Final(error) | Self::Data(error) => error,
            Self::Diverged { what, .. } => Error::failed(format_args!("{what} is not finite")),
            Self::LostPeer(cause) => Error::failed(cause),
        }
    }
}

impl From<Error> for TrainError {
    fn from(error: Error) -> Self {
        Self::Cause(error)
    }
}
