//! The data of the node that records a job's last start: `<milliseconds since 1970> <uuid> <interval>`.

use std::time::Duration;

use uuid::Uuid;

#[derive(Clone, Copy)]
pub(crate) struct LastStart {
    /// The time since the Unix epoch, by the clock of the ensemble's leader.
    pub at: Duration,
    /// This id lets a caller whose reply was lost recognize its own record.
    pub id: Uuid,
    /// The interval that the start was recorded with, for display only.
    pub min_interval: Option<Duration>,
}

impl LastStart {
    /// Returns `None` for empty `data`, and ignores any words after the interval.
    pub fn parse(data: &[u8]) -> Result<Option<Self>, &'static str> {
        if data.is_empty() {
            return Ok(None);
        }
        let text = String::from_utf8_lossy(data);
        let mut words = text.split_whitespace();
        let millis = words.next().and_then(|word| word.parse().ok());
        let id = words.next().and_then(|word| word.parse().ok());
        let (millis, id) = millis.zip(id).ok_or("its data is not a time and a uuid")?;
        let min_interval =
            words.next().and_then(|word| word.parse().ok()).map(Duration::from_millis);
        Ok(Some(Self { at: Duration::from_millis(millis), id, min_interval }))
    }

    pub fn encode(self) -> Vec<u8> {
        let interval =
            self.min_interval.map_or_default(|interval| format!(" {}", interval.as_millis()));
        format!("{} {}{interval}", self.at.as_millis(), self.id).into_bytes()
    }
}
